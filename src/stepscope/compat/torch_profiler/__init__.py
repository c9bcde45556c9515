"""A drop-in for `torch.profiler` and `torch.autograd.profiler` that also leaves a run folder.

Whatever only describes a profile, or only calls its methods, is torch's own, so that objects from either package work
with the other.

Start at `profiling`, which records. `trace_reader` reads each trace into the columns that `events` gives views of,
`results` lists and sums those, and `table` and `exports` write torch's formats.
"""

from torch.autograd.profiler import emit_itt, emit_nvtx, record_function
from torch.profiler import (
    DeviceType,
    ProfilerAction,
    ProfilerActivity,
    itt,
    kineto_available,
    schedule,
    supported_activities,
    tensorboard_trace_handler,
)

from stepscope.capture.torch_internals.profiler import ExperimentalConfig as _ExperimentalConfig
from stepscope.compat.torch_profiler.events import FunctionEvent, FunctionEventAvg
from stepscope.compat.torch_profiler.execution_trace import (
    ExecutionGraphObserver,
    ExecutionTraceObserver,
    record_function_with_args_enter,
    record_function_with_args_exit,
)
from stepscope.compat.torch_profiler.profiling import profile
from stepscope.compat.torch_profiler.results import EventList

_record_function_with_args_enter = record_function_with_args_enter
_record_function_with_args_exit = record_function_with_args_exit

__all__ = [
    "DeviceType", "EventList", "ExecutionGraphObserver", "ExecutionTraceObserver", "FunctionEvent", "FunctionEventAvg",
    "ProfilerAction", "ProfilerActivity", "_ExperimentalConfig", "_record_function_with_args_enter",
    "_record_function_with_args_exit", "emit_itt", "emit_nvtx", "itt", "kineto_available", "profile", "record_function",
    "record_function_with_args_enter", "record_function_with_args_exit", "schedule", "supported_activities",
    "tensorboard_trace_handler",
]  # fmt: skip
