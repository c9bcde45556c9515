"""Every use of torch's private parts, so that what a new torch can break is in one place.

Start at `features.py`, which lists the private names. This package may import torch and `process`.
"""

# Under `stepscope run`, importing torch installs the watch, which loads most of capture. It must therefore happen
# before any of that is half loaded, and here is the earliest place.
import torch  # noqa: F401
