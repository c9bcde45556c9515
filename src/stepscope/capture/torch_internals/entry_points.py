"""The places in torch at which the program is watched: modules, optimizers, loaders' workers and transforms."""

import inspect
import multiprocessing
import sys
from types import CodeType, FunctionType
from typing import Any

import torch as _torch

from stepscope.capture.process.patches import Listener, Patches
from stepscope.capture.torch_internals.compiler import hide_from_compiler

torch: Any = _torch  # much of what follows has no type stubs

_GradScaler = torch.amp.GradScaler


def worker_loop_code() -> CodeType:
    code: CodeType = inspect.unwrap(torch.utils.data._utils.worker._worker_loop).__code__
    return code


def loader_of_worker(args: tuple[Any, ...]) -> int:
    """Return a number that only the workers which a loader started together have, or 0.

    multiprocessing counts a process's children in their names, and a loader starts its workers one after the other.
    """
    given = dict(zip(worker_loop_code().co_varnames, args, strict=False))
    child, place = multiprocessing.current_process().name.replace(":", "-").rpartition("-")[2], given.get("worker_id")
    return max(int(child) - place, 0) if child.isdecimal() and type(place) is int else 0


def transform_codes() -> list[CodeType]:
    """Return the code of the functions inside which vmap, grad, vjp and jvp wrap tensors."""
    modules = [sys.modules.get(f"torch._functorch.{name}") for name in ("vmap", "eager_transforms")]
    names = ("_flat_vmap", "grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums", "_autograd_grad")
    functions = (getattr(module, name, None) for module in modules for name in names)
    codes = [inspect.unwrap(function).__code__ for function in functions if function]
    older = getattr(sys.modules.get("torch._vmap_internals"), "_vmap", None)  # of `is_grads_batched` and `vectorize`
    return codes + [each for each in (older.__code__.co_consts if older else ()) if isinstance(each, CodeType)]


def optimizer_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if isinstance(args[0], _GradScaler):
        return args[1] if len(args) > 1 else kwargs.get("optimizer")
    return args[0]


def stepping_optimizer() -> object:
    """Find the optimizer on the stack, from inside the range that torch opens around its step."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def _announced_module_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    # This code runs with the globals of torch.nn.modules.module.
    try:
        return _stepscope_module_call(self, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


MODULE_CALL: FunctionType = torch.nn.Module.__call__
MODULE_CALL_CODE: CodeType = MODULE_CALL.__code__
ANNOUNCED_MODULE_CALL_CODE: CodeType = _announced_module_call.__code__


def announce_module_calls(listener: Listener, patches: Patches, *_: object) -> None:
    """Prepare `MODULE_CALL` to have its code swapped for `ANNOUNCED_MODULE_CALL_CODE` and back.

    Swapping costs nothing for the modules inside a model, and Dynamo only ever meets torch's own code. Hooks
    would slow every module, be pickled with it, and turn off fused paths.
    """
    plain = FunctionType(MODULE_CALL_CODE, MODULE_CALL.__globals__)
    MODULE_CALL.__globals__["_stepscope_module_call"] = patches.wrapper(plain, listener)
    # Another thread may be just inside the swapped code, so the name stays, for torch's own function.
    patches.on_undo(lambda: MODULE_CALL.__globals__.update(_stepscope_module_call=plain))
    hide_from_compiler(_announced_module_call, callees_too=False)
