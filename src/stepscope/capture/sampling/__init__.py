"""The part of a recording that needs no torch: stack samples, resident memory and garbage collections.

Start at `recorder.py`. This package loads as the interpreter starts, and may import only `process`.
"""
