"""Gives the kernels of replayed CUDA graphs the operators that captured them.

Start at `restoring`, which reads the graphs with `captured` and pairs them with replays by `matching`. This package may
import `steps`, `attribution`, `device` and the loose modules of `derive`.
"""
