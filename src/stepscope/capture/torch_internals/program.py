"""Reads the state of the program: its version of torch, its ranks, its modules and autograd."""

from collections.abc import Callable, Iterable
from typing import Any

import torch as _torch

from stepscope.capture.torch_internals.features import LINES, PROFILER

torch: Any = _torch  # much of what follows has no type stubs

VERSION = str(torch.__version__)
COMPILED_CHILD = "_orig_mod"  # the name of a module inside the wrapper that torch.compile returns
Module = torch.nn.Module
Tensor = torch.Tensor
Parameter = torch.nn.Parameter
ScriptFunction = torch.jit.ScriptFunction
is_compiling: Callable[[], bool] = torch.compiler.is_compiling
is_dynamo_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)

_DUMPS_OF_COLLECTIVES = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def facts(device: int | None) -> dict[str, Any]:
    """Describe the process for its log."""
    found = {"torch_version": VERSION, "threads": torch.get_num_threads(), "device_name": "CPU"}
    if torch.cuda.is_initialized():
        found["device_name"] = torch.cuda.get_device_name(device)
        found["gpu_uuid"] = str(getattr(torch.cuda.get_device_properties(device), "uuid", "")) or None
    elif torch.xpu.is_initialized():
        found["device_name"] = torch.xpu.get_device_name()
    return found | place_among_ranks()


def place_among_ranks() -> dict[str, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    return {}


def collective_records() -> list[str]:
    """Return torch's own records of recent collectives, as JSON. Those with stacks would import the compiler."""
    dumps = (getattr(getattr(torch._C, "_distributed_c10d", None), name, None) for name in _DUMPS_OF_COLLECTIVES)
    return [dump(True, False).decode() for dump in dumps if dump] if place_among_ranks() else []


def group_sizes() -> list[int]:
    """List the sizes of the process groups that this rank is in."""
    groups = getattr(getattr(torch.distributed.distributed_c10d, "_world", None), "pg_group_ranks", {})
    return sorted({len(ranks) for ranks in list(groups.values())})


def compiled_region_of(module: Any) -> object:
    """Return the object by which Dynamo's hooks know a compiled module, or else the module itself."""
    return vars(module).get("dynamo_ctx", module)


def is_tracing_a_graph() -> bool:
    return torch._guards.TracingContext.try_get() is not None


@LINES.otherwise(0)
def autograd_nodes_made() -> int:
    return int(torch._C._autograd._get_sequence_nr())


@PROFILER.otherwise(False)
def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def with_subclasses(kind: type) -> set[type]:
    children: list[type] = type.__subclasses__(kind)
    return {kind}.union(*map(with_subclasses, children))


def children(module: Any) -> Iterable[tuple[str, Any]]:
    return [(name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def script_method_of(owner: Any, name: str) -> Callable[..., Any] | None:
    """Return a plain method to stand in for a class's `script_method`, which only its instances have."""
    if not (isinstance(owner, type) and issubclass(owner, torch.jit.ScriptModule)) or hasattr(owner, name):
        return None

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__(name)(*args, **kwargs)

    return method if name in vars(owner).get("_methods", ()) else None


def own_tensors(module: Any) -> list[Any]:
    return [
        each for kind in ("_parameters", "_buffers") for each in vars(module).get(kind, {}).values() if each is not None
    ]


def without_compile_wrapper(module: Any) -> Any:
    wrapped = vars(module).get("_modules", {})
    return wrapped[COMPILED_CHILD] if COMPILED_CHILD in wrapped else module  # noqa: SIM401


def is_made_by_the_compiler(module: Any) -> bool:
    """Dynamo calls a traced graph as a module, and under DDP each of its parts too."""
    kind = type(without_compile_wrapper(module))
    return issubclass(kind, torch.fx.GraphModule) or kind.__module__.startswith("torch._dynamo.backends")


def class_name(module: Any) -> str:
    return type(without_compile_wrapper(module)).__name__


def distributed_info() -> dict[str, object]:
    """Return what torch.profiler writes about a distributed job, which TensorBoard and other readers look for."""
    if not (place := place_among_ranks()):
        return {}
    distributed = torch.distributed
    info = {"backend": distributed.get_backend(), **place}
    if describe_groups := getattr(distributed.distributed_c10d, "_get_all_pg_configs", None):
        info |= {"pg_count": distributed.get_pg_count(), "pg_config": describe_groups()}
    if info["backend"] == "nccl":
        info["nccl_version"] = ".".join(map(str, torch.cuda.nccl.version()))
    return info
