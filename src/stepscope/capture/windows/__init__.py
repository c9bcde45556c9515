"""Windows: the few steps during which torch's profiler and other collectors run.

`policies.py` says when a window is due, `controller.py` opens and closes it where that is safe, and `window.py` runs
its collectors. They may import `memory`, `tracing`, `torch_internals` and `process`.
"""
