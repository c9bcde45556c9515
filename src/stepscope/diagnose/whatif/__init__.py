"""`stepscope whatif`: replays the steps with the work that a user names removed or made faster.

Start at `prediction.py`. Of `diagnose` it may import only `replay` and `assumptions`.
"""
