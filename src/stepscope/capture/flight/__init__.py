"""The flight recorder, which keeps every host operator in fixed-size rings and saves them when a step stalls.

Start at `recorder.py`. `callback.cpp` and its headers fill the rings. This package is loaded only on request, and may
import `torch_internals`, `sampling` and `process`.
"""
