"""Where in torch the program can be watched."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch as _torch

from stepscope.capture.patches import Patches, Wrap

torch: Any = _torch  # much of what follows has no type stubs

COMPILER_MODULE = "torch._dynamo.eval_frame"
RecordFunction = torch.autograd.profiler.record_function

_GradScaler = torch.amp.GradScaler


def wrap_loaders(patches: Patches, start: Wrap, fetch: Wrap) -> None:
    patches.wrap(torch.utils.data.DataLoader, "__iter__", start)
    patches.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", fetch)


def wrap_loader_workers(patches: Patches, worker: Wrap) -> None:
    patches.wrap(torch.utils.data._utils.worker, "_worker_loop", worker)


def wrap_backward(patches: Patches, backward: Wrap) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", backward)


def wrap_future_optimizers(patches: Patches, made: Wrap, step: Wrap, zero_grad: Wrap) -> None:
    optimizer = torch.optim.Optimizer
    # torch applies this to each optimizer class's own step, when the first of its kind is made.
    patches.wrap(optimizer, "profile_hook_step", lambda add_hooks: staticmethod(lambda own: step(add_hooks(own))))
    patches.wrap(optimizer, "_patch_step_function", made)
    patches.wrap(optimizer, "zero_grad", zero_grad)
    # A Ray worker can be sent an optimizer before it is watched.
    for kind in _descendants(optimizer):
        if getattr(vars(kind).get("step"), "hooked", False):
            patches.wrap(kind, "step", step)


def _descendants(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return {each for child in children for each in (child, *_descendants(child))}


def wrap_scaled_steps(patches: Patches, step: Wrap) -> None:
    """A GradScaler skips the optimizer after an overflow, and the step is over all the same."""
    patches.wrap(_GradScaler, "step", step)


def wrap_settings(patches: Patches, made: Callable[[str], Wrap]) -> None:
    patches.wrap(torch, "set_num_threads", made("threads"))
    patches.wrap(torch.autograd.set_detect_anomaly, "__init__", made("anomaly"))
    patches.wrap(torch.autograd.detect_anomaly, "__enter__", made("anomaly"))


def optimizer_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if isinstance(args[0], _GradScaler):
        return args[1] if len(args) > 1 else kwargs.get("optimizer")
    return args[0]


def stepping_optimizer() -> object:
    """From inside the range that torch opens around an optimizer's step."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def wrap_profiler_starts(patches: Patches, start: Wrap) -> None:
    for owner in (torch.autograd, torch.autograd.profiler, sys.modules.get("torch.autograd.profiler_legacy")):
        for name in ("_run_on_profiler_start", "_prepare_profiler", "_enable_profiler", "_enable_profiler_legacy"):
            if hasattr(owner, name):
                patches.wrap(owner, name, start)


class _WithOneMore:
    """Stands for a compiled region's list of hooks."""

    def __init__(self, hooks: list[Any], one_more: Any) -> None:
        self._hooks, self._one_more = hooks, one_more
        self.append = hooks.append

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._hooks, self._one_more])


def on_compiled_call(patches: Patches, enter: Callable[[object], Callable[[], None]]) -> None:
    """`enter(region)` runs before each call of compiled code, and what it returns runs after, unseen by Dynamo.

    A property, so that it reaches regions that were compiled earlier, and leaves nothing in them.
    """
    name = "enter_exit_hooks"

    def read(region: Any) -> _WithOneMore:
        return _WithOneMore(vars(region)[name], lambda: enter(region))

    def write(region: Any, hooks: list[Any]) -> None:
        vars(region)[name] = hooks

    for accessor in (read, write):
        hide_from_compiler(accessor, callees_too=True)
    patches.set(sys.modules[COMPILER_MODULE].OptimizeContext, name, property(read, write))


def compiled_call_arguments() -> object:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame and (frame.f_locals.get("args"), frame.f_locals.get("kwargs"))


def hide_from_compiler(function: Any, *, callees_too: bool) -> None:
    with contextlib.suppress(AttributeError):  # which `features.COMPILER` reports
        frames = torch._C._dynamo.eval_frame
        callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


def _announced_module_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    # Runs with the globals of torch.nn.modules.module.
    try:
        return _stepscope_module_call(self, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


MODULE_CALL: FunctionType = torch.nn.Module.__call__
MODULE_CALL_CODE: CodeType = MODULE_CALL.__code__
ANNOUNCED_MODULE_CALL_CODE: CodeType = _announced_module_call.__code__


def wrap_module_calls(forward: Wrap) -> None:
    """Prepare `MODULE_CALL` to have its code swapped for `ANNOUNCED_MODULE_CALL_CODE` and back.

    Swapping costs nothing for the modules inside a model, and Dynamo only ever meets torch's own code. Hooks
    would slow every module, be pickled with it, and turn off fused paths.
    """
    plain = FunctionType(MODULE_CALL_CODE, MODULE_CALL.__globals__)
    MODULE_CALL.__globals__["_stepscope_module_call"] = forward(plain)
    hide_from_compiler(_announced_module_call, callees_too=False)
