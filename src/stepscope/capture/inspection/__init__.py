"""The inspection: a window that looks at tensors' values, and at which operator reads which result.

Start at `inspector.py`. It only watches, through torch's profiler and the tracer. A mode of torch's would see more, but
it makes some operators take other paths, which changes results. No value leaves the process: the file has only counts,
and which samples were equal. `ingest/derive/flow` draws the conclusions.

It may import `tracing` and the layers below it.
"""
