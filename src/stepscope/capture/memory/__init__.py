"""What the job records of its memory beyond the allocations that torch's profiler reports: owners, leaks and failures.

Start at `ownership.py`. This package may import `tracing`, `torch_internals` and `process`.
"""
