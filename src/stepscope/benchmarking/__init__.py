"""`stepscope.benchmark`: times a function, or several variants side by side, and checks what they compute.

Start at `runner`, which takes the `variants` through `timing`, `checks` and `operators` to a `result`. This package
runs in the user's program. It may import torch's public API, and `output` with every layer below it.
"""
