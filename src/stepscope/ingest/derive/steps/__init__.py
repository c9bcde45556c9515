"""Finds a process's steps, times them, and says which are steady and which stalled.

Start at `run` for a process that stepscope watched, and at `trace` for another tool's trace. Both hand a list of calls
to `finder`, and `table` times the result. This package may import `attribution`, `device` and the loose modules of
`derive`.
"""
