"""Wraps torch's entry points so that the watch hears of them, leaving no mark on tracebacks or graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from stepscope.capture import current, torch_internals
from stepscope.capture.loader_worker import sampling_worker
from stepscope.capture.recorder import Recorder
from stepscope.capture.torch_internals import Wrap, is_compiling
from stepscope.capture.watch import Watch
from stepscope.store.layout import Call


def _watched(call: Call) -> Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            watch, begun = current.watch, None
            try:
                begun = watch and watch.begin(call, args, kwargs)
                result = original(*args, **kwargs)
            except BaseException as error:
                # A bare raise does not put this frame back.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                if watch and begun:
                    watch.end(begun, None, raised=True)
                raise
            if watch and begun:
                watch.end(begun, result)
            return result

        torch_internals.hide_from_compiler(watched, callees_too=False)
        return watched

    return wrap


def _preceded_by(action: Callable[[Watch, tuple[Any, ...]], object]) -> Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            if current.watch and not is_compiling():
                action(current.watch, args)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        torch_internals.hide_from_compiler(preceded, callees_too=False)
        torch_internals.hide_from_compiler(action, callees_too=True)
        return preceded

    return wrap


def _sampled(worker_loop: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(worker_loop)
    def sampled(*args: Any, **kwargs: Any) -> None:
        watch, current.watch = current.watch, None  # a worker is not a process that steps
        with sampling_worker(watch.recorder.run if watch else None, sys._getframe().f_code):
            worker_loop(*args, **kwargs)

    return sampled


def install() -> None:
    for entry in (Watch.begin, Watch.end, Watch.mark_step, Recorder.on_collection, current.step):
        torch_internals.hide_from_compiler(entry, callees_too=True)
    torch_internals.wrap_profiler_starts(_preceded_by(lambda watch, _: watch.schedule.make_way()))
    torch_internals.wrap_loaders(_watched(Call.LOADER), _watched(Call.FETCH), _sampled)
    torch_internals.wrap_module_calls(_watched(Call.FORWARD))
    torch_internals.wrap_backward(_watched(Call.BACKWARD))
    made = _preceded_by(lambda watch, args: watch.pacer.optimizers.setdefault(id(args[0]), args[0]))
    torch_internals.wrap_optimizers(made, _watched(Call.OPTIMIZER), _watched(Call.ZERO_GRAD))


def install_for_compiler() -> None:
    torch_internals.on_compiled_call(
        lambda region: current.watch.enter_compiled(region) if current.watch else lambda: None
    )
