"""Reads stepscope's own run folder, which docs/reference/run-folder.md describes. Start at `process`.

`records` has the types of what a job writes. This package imports `kineto` and `memory_snapshot` for the files that
torch wrote, and never `capture`.
"""
