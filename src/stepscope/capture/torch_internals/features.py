"""The private names of torch that each part of a recording needs. On a torch that lacks one, that part is left out.

A part asks before it starts, since a failure halfway could leave torch's profiler running or a range open. Private
names that only refine a result are not here: they are read with a default.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from stepscope.capture.process.log import Log
from stepscope.contract.warnings import PART_UNSUPPORTED, code_for

Function = TypeVar("Function", bound=Callable[..., Any])
_told: set[str] = set()  # kept apart from the log, since each profile and forked child has its own


@dataclass(frozen=True)
class Feature:
    code: str
    without: str  # what the user then goes without
    names: tuple[str, ...]  # from `torch`, or `module:name` for a module that the program may never import

    def missing(self) -> str | None:
        return next((name for name in self.names if not _exists(name)), None)

    def is_usable(self, log: Log) -> bool:
        """Say whether this torch has all the names, and warn once if it does not."""
        if name := self.missing():
            name = name.replace(":", ".") if ":" in name else f"torch.{name}"
            message = f"torch {torch.__version__} has no {name}, so stepscope switched off {self.without}."
            report = log.notice if self.code in _told else log.warn
            _told.add(self.code)
            report(code_for(PART_UNSUPPORTED, self.code), f"{message} The program goes on.")
        return name is None

    def otherwise(self, fallback: object) -> Callable[[Function], Function]:
        """Decorate a function that other parts call too, so that without the feature it only returns `fallback`."""

        def decorate(function: Function) -> Function:
            return cast(Function, lambda *_: fallback) if self.missing() else function

        return decorate


def _exists(name: str) -> bool:
    module, _, path = name.rpartition(":")
    if (owner := sys.modules.get(module or "torch")) is None:
        return True
    *owners, last = path.split(".")
    for each in owners:
        owner = getattr(owner, each, None)
    return hasattr(owner, last) or (isinstance(owner, type) and any(_gives(kind, last) for kind in owner.__mro__))


def _gives(kind: type, attribute: str) -> bool:
    """Say whether a class gives its instances the attribute."""
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    return attribute in (*getattr(kind, "__annotations__", ()), *(code.co_names if code else ()))


LOADERS = Feature("loaders", "the timing of loaders", ("utils.data.dataloader._BaseDataLoaderIter",))
LOADER_WORKERS = Feature(
    "loader_workers", "the sampling of loaders' workers", ("utils.data._utils.worker._worker_loop",)
)
BACKWARD = Feature("backward", "the timing of backward", ("autograd._engine_run_backward",))
OPTIMIZERS = Feature("optimizers", "the timing of optimizers", ("optim.Optimizer._patch_step_function",))
PROFILER = Feature(
    "profiler",
    "the recording of operators, kernels and allocations",
    (
        "autograd.profiler.profile._prepare_trace",
        "autograd.profiler.profile._start_trace",
        "autograd._add_metadata_json",
        # These tell of another profiler.
        "autograd._profiler_enabled",
        "autograd.profiler._is_profiler_enabled",
        "autograd.profiler.KinetoStepTracker._step_dict",
        "autograd.profiler._prepare_profiler",
        "autograd.profiler._enable_profiler",
        "autograd.profiler._run_on_profiler_start",
        "_C._autograd._profiler_type",
        "_C._profiler.ActiveProfilerType",
        # These are needed to stop safely.
        "autograd.profiler._disable_profiler",
        "_C._current_graph_task_id",
        "_C.DisableTorchFunctionSubclass",
        "ops.profiler._record_function_exit._RecordFunction",
        "_C._autograd._enable_record_function",
        "autograd.profiler._set_is_profiler_enabled",
    ),
)
RANGES = Feature(
    "ranges",
    "the annotations among operators",
    ("autograd._record_function_with_args_enter", "autograd._record_function_with_args_exit"),
)
# Recorded shapes would otherwise make `swap_tensors` raise.
SHAPES = Feature("shapes", "the shapes of operators", ("_C._swap_tensor_impl", "_C._WeakTensorRef", "Tensor._cdata"))
LINES = Feature("lines", "the modules and lines of operators", ("_C._autograd._get_sequence_nr", "nn.Module._modules"))
# Dynamo would otherwise compile the tracer, and the code that announces a module's call.
COMPILER = Feature(
    "compiler",
    "the timing of modules, and the modules and lines of operators",
    (
        "_C._dynamo.eval_frame.set_code_exec_strategy",
        "_C._dynamo.eval_frame._FrameAction",
        "_C._dynamo.eval_frame._FrameExecStrategy",
        "_guards.TracingContext.try_get",
        "torch._dynamo.eval_frame:OptimizeContext.enter_exit_hooks",
    ),
)
COMPILATIONS = Feature(
    "compilations",
    "the record of compilations",
    (
        "torch._dynamo.utils:_compilation_metrics",
        "torch._dynamo.utils:graph_break_reasons",
        "torch._dynamo.utils:add_compilation_metrics_to_chromium",
        "torch._dynamo.convert_frame:_compile",
    ),
)
COMPILED_GRAPHS = Feature(
    "compiled_graphs",
    "the modules, lines and FLOPs inside compiled code",
    ("_C._profiler._RecordFunctionFast",),
)
TENSORS = Feature(
    "tensors",
    "the count of live tensors and the search for needless gradients",
    (
        "_C.DisableTorchFunction",
        "_C._DisableTorchDispatch",
        "_C._data_address",
        "_C._functions.MulBackward0._sequence_nr",
        "_C._functions.MulBackward0._raw_saved_self",
        "Tensor._version",
        "nn.Module._parameters",
        "nn.Module._buffers",
    ),
)
INSPECTION = Feature(
    "inspection",
    "the look at values and data flow",
    (
        *TENSORS.names[:3],
        *RANGES.names,
        "_C._are_functorch_transforms_active",
        "_C._functorch.is_functorch_wrapped_tensor",
        "_C._autograd._ProfilerResult.experimental_event_tree",
        "_C._profiler._TensorMetadata.storage_data_ptr",
        "_C._profiler._TensorMetadata.impl_ptr",
        "_C._profiler._EventType",
        "_C._profiler.RecordScope",
    ),
)
# torch 2.9 does not, and there the only way to a saved tensor would run checkpointing's recomputation.
SHOWS_SAVED_TENSORS = _exists("_C._autograd.SavedTensor.data")
GPU_TIMER = Feature(
    "gpu_timer", "the timing of phases on the GPU", ("_C._CudaEventBase", "_C._cuda_getCurrentRawStream")
)
GPU_HISTORY = Feature(
    "gpu_history",
    "the snapshots of GPU memory",
    (
        "_C._cuda_isHistoryEnabled",
        "cuda.memory._record_memory_history",
        "cuda.memory._record_memory_history_impl",
        "cuda.memory._record_memory_history_legacy",
        "cuda.memory._snapshot",
    ),
)
