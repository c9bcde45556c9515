"""Drop-ins for other profilers, and adapters for trainers.

`torch_profiler`, `xformers`, `mxnet`, `pyprof` and `ray` each imitate one tool, down to its import paths and output.
`lightning` and `transformers` record from a trainer's callbacks. All but `ray` record through a subclass of
`api.recording.SavedSession`.

This package may import torch's public parts and any package of ours but `cli` and `doctor`. It runs inside the job, so
it loads DuckDB only when a result needs it.
"""
