"""Looks inside code that torch.compile generated.

Start at `attribution`, which gives each kernel in a trace its cost and its sources. `kernels` finds the nodes of a
lowered graph that a kernel computes, and `sources` the program's call that each node came from. `regions` prices
guards and graph breaks. This package may import `attribution`, `device` and the loose modules of `derive`.
"""
