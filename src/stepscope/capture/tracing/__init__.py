"""What a window adds to torch's trace: the user's lines, the calls of modules, ranges and needless gradients.

Start at `tracer.py`. This package may import `torch_internals` and `process`.
"""
