"""Wraps the few places in training libraries where torch's own entry points tell too little.

None is imported here. Each is wrapped once the program has imported it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

from stepscope.capture import current
from stepscope.capture.after_import import after_import
from stepscope.capture.log import Log
from stepscope.capture.patches import Patches, Wrap, drop_own_frame
from stepscope.capture.torch_internals.entry_points import hide_from_compiler
from stepscope.capture.torch_internals.program import LoaderStandIn, is_compiling
from stepscope.capture.watch import Watch
from stepscope.store.layout import Call

_End = Callable[[Any, BaseException | None], object]  # is given the result, or what was raised
_Begin = Callable[[Watch, tuple[Any, ...], dict[str, Any]], _End | None]
_evaluating: list[_End] = []  # ends the Lightning step that is open


class _Superseded(Exception):
    """Ends a call without logging it, as when generate() has more to say about the same time."""


def wrap_frameworks(patches: Patches, log: Log) -> None:
    def wrap(name: str, wrap_module: Callable[[Patches, Any], None]) -> None:
        with log.guarding(f"hook into {name.partition('.')[0]}"):
            wrap_module(patches, sys.modules[name])

    for name, wrap_module in (
        ("transformers.generation.utils", _wrap_generate),
        ("accelerate.data_loader", _wrap_prepared_loaders),
        ("lightning.pytorch.strategies.strategy", _wrap_lightning_steps),
        ("pytorch_lightning.strategies.strategy", _wrap_lightning_steps),
    ):
        patches.on_undo(after_import(name, functools.partial(wrap, name, wrap_module)))


def _around(begin: _Begin) -> Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def around(*args: Any, **kwargs: Any) -> Any:
            end = None if is_compiling() or not current.watch else begin(current.watch, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                if end:
                    end(None, error)
                raise
            if end:
                end(result, None)
            return result

        hide_from_compiler(around, callees_too=False)
        hide_from_compiler(begin, callees_too=True)
        return around

    return wrap


def _as_call(watch: Watch, call: Call, *args: Any) -> _End | None:
    begun = watch.begin(call, args, {})
    return functools.partial(watch.end, begun) if begun else None


def _wrap_generate(patches: Patches, module: Any) -> None:
    """Every decoding method asks once a token whether to stop, whichever models it calls and however often."""
    patches.wrap(module.GenerationMixin, "generate", _around(_generation_begins))
    patches.wrap(module.StoppingCriteriaList, "__call__", _around(_token_made))


def _generation_begins(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _End | None:
    if _evaluating:
        _evaluating.pop()(None, _Superseded())
    settings = kwargs.get("generation_config"), getattr(args[0], "generation_config", None)
    asked = kwargs.get("num_return_sequences"), *(getattr(each, "num_return_sequences", None) for each in settings)
    return watch.begin_generation((args, kwargs), next((count for count in asked if type(count) is int), 1))


def _token_made(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    watch.mark_token((args, kwargs))


def _wrap_lightning_steps(patches: Patches, module: Any) -> None:
    """Lightning calls these methods and not the model, which would leave all but its submodules out of forward."""
    patches.wrap(module.Strategy, "training_step", _around(_training_step_begins))
    for name in ("validation_step", "test_step", "predict_step"):
        patches.wrap(module.Strategy, name, _around(_evaluation_step_begins))


def _training_step_begins(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _End | None:
    is_only_forward = getattr(getattr(args[0], "lightning_module", None), "automatic_optimization", False)
    return _lightning_step_begins(watch, args, kwargs) if is_only_forward else None


def _evaluation_step_begins(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _End | None:
    if not (end := _lightning_step_begins(watch, args, kwargs)):
        return None
    _evaluating[:] = [end]
    return lambda result, error: _evaluating.pop()(result, error) if _evaluating else None


def _lightning_step_begins(watch: Watch, args: tuple[Any, ...], _: object) -> _End | None:
    model = getattr(args[0], "lightning_module", None)
    return None if model is None else _as_call(watch, Call.FORWARD, model, *args[1:])


class _Batches:
    """The generator of a loader that Accelerate has prepared.

    It reads one batch ahead of the loop, so torch's own fetches would count each batch in the step before its own.
    """

    def __init__(self, generator: Any, loader: LoaderStandIn) -> None:
        self._generator, self.loader = generator, loader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        watch = current.watch
        end = _as_call(watch, Call.FETCH, self.loader) if watch and not is_compiling() else None
        try:
            batch = next(self._generator)
        except BaseException as error:
            drop_own_frame(error)
            if end:
                end(None, error)
            raise
        if end:
            end(batch, None)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_generator"), name)


def _wrap_prepared_loaders(patches: Patches, module: Any) -> None:
    def wrap(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        def batches(loader: Any) -> Any:
            base = vars(loader).get("base_dataloader")
            if base is None or is_compiling() or not current.watch:
                return original(loader)
            stand_in = LoaderStandIn(base, is_split=bool(vars(loader).get("split_batches")))
            if end := _as_call(current.watch, Call.LOADER, stand_in):
                end(None, None)
            return _Batches(original(loader), stand_in)

        hide_from_compiler(batches, callees_too=False)
        return batches

    hide_from_compiler(_Batches.__next__, callees_too=False)
    for loader in (module.DataLoaderShard, module.DataLoaderDispatcher):
        patches.wrap(loader, "__iter__", wrap)
