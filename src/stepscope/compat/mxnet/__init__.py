"""A drop-in for `mxnet.profiler` that records PyTorch programs. The package stands in for `mxnet` too.

Start at `profiler`, the interface. `session` holds the process's state and opens windows, `trace_reader` turns a window
into `records` and `aggregates`, and those two write MXNet's trace file and its statistics.
"""

import stepscope.capture.torch_internals  # noqa: F401  (torch must load before the rest of capture.)
from stepscope.compat.mxnet import base as base
from stepscope.compat.mxnet import profiler as profiler
from stepscope.compat.mxnet.profiler import *  # noqa: F403
