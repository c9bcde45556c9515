"""The means by which stepscope lives in another program's process: a log, patches, and safety from signals.

Start at `log.py`, `patches.py` and `signals.py`. This package loads as the interpreter starts, so it imports only the
standard library and `contract`.
"""
