"""Listens to the patches in torch and in training libraries, and tells the watch."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, Self

from stepscope.capture import current
from stepscope.capture.compiling.compilations import compiler
from stepscope.capture.process import patches, signals
from stepscope.capture.process.log import Log
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import CustomPatch, End, Instead, Listener, Patches, patch_of
from stepscope.capture.torch_internals import (
    entry_points,
    features,
    graph_captures,
    kineto,
    profiler,
    program,
    swapping,
)
from stepscope.capture.torch_internals.batches import LoaderStandIn
from stepscope.capture.torch_internals.compiler import hide_from_compiler, on_compiled_call
from stepscope.capture.torch_internals.program import is_compiling
from stepscope.capture.watching.watch import Watch
from stepscope.capture.windows import gpu_tracing
from stepscope.contract.layout import Call

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_FORWARD = Call.FORWARD
_CALL_OF_RANGE = {"Optimizer.step": Call.OPTIMIZER, "Optimizer.zero_grad": Call.ZERO_GRAD}


def apply(all_patches: Patches, log: Log, scope: PatchScope) -> None:
    """Patch torch. `scope` says whether the program has only just imported it, or is under way."""
    patches.is_dynamo_compiling = program.is_dynamo_compiling
    for entry in (patches.call_listener, current.step, current.pause, current.resume, *signals.ENTRIES):
        hide_from_compiler(entry, callees_too=True)
    hide_from_compiler(all_patches.wrapper(int, lambda *_: None), callees_too=False)  # all wrappers share their code
    hide_from_compiler(signals.GATE, callees_too=False)
    hooks = _Hooks(all_patches, log)
    all_patches.apply(PatchScope.TORCH, hooks.always())
    all_patches.apply(scope, hooks.from_the_start() if scope is PatchScope.RUN else hooks.under_way())


def _watched(listener: Callable[[Watch, Arguments, Keywords], End | None]) -> Listener:
    """Make a listener that is called with the watch, and only while there is one and nothing is being compiled."""

    def listen(args: Arguments, kwargs: Keywords) -> End | None:
        return listener(watch, args, kwargs) if (watch := current.watch) and not is_compiling() else None

    return listen


def _listener_for(call: Call) -> Callable[[Arguments, Keywords], End | None]:
    """Make the listener for one kind of call. It runs several times a step, so it does without `_watched`."""

    def listen(args: Arguments, kwargs: Keywords) -> End | None:
        return watch.begin(call, args, kwargs) if (watch := current.watch) and not is_compiling() else None

    return listen


def _module_called(args: Arguments, kwargs: Keywords) -> End | None:
    if not (watch := current.watch) or is_compiling():
        return None
    return watch.begin(_FORWARD, args, kwargs) if watch.detector.trains else watch.serving.module_called(args, kwargs)


class _Superseded(Exception):
    """Ends a call without logging it, as when `generate()` has more to say about the same time."""


class _Hooks:
    """The listeners for the table of patches, grouped by the scopes in which they apply."""

    def __init__(self, all_patches: Patches, log: Log) -> None:
        self._patches, self._log = all_patches, log
        self._ranges: dict[int, End] = {}  # the ends of the optimizers' open ranges
        self._evaluating: list[End] = []  # ends the Lightning step that is open
        # No function of ours lies between the wrapper and the generator, so tracebacks gain no frame.
        resume = all_patches.wrapper(methodcaller("resume"), _watched(_prepared_batch_fetched))
        self._batches: type[_Batches] = type("_Batches", (_Batches,), {"__next__": resume})

    def always(self) -> dict[str, Listener | CustomPatch]:
        listeners: dict[str, Listener | CustomPatch] = {
            "module_called": CustomPatch(partial(entry_points.announce_module_calls, _module_called)),
            "scaler_steps": _listener_for(Call.OPTIMIZER),
            "compiled_code_called": CustomPatch(self._hook_the_compiler),
            "profiler_starts": _profiler_starts,
            "tensors_swapped": _tensors_swapped,
            "capture_begins": graph_captures.begins,
            "capture_ends": graph_captures.ends,
            "generation_begins": _watched(self._generation_begins),
            "token_made": _watched(lambda watch, args, kwargs: watch.mark_token((args, kwargs))),
            "prepared_loader_starts": _watched(self._prepared_loader_starts),
            "lightning_trains": _watched(_lightning_trains),
            "lightning_evaluates": _watched(self._lightning_evaluates),
        }
        self._patches.on_undo(graph_captures.forget_all)
        if features.LOADERS.is_usable(self._log):
            listeners |= {"loader_starts": _listener_for(Call.LOADER), "batch_fetched": _listener_for(Call.FETCH)}
        if features.COMPILATIONS.is_usable(self._log):
            listeners |= compiler.listeners(
                lambda: current.watch.recorder.log if current.watch else None,
                lambda: current.watch.tracer() if current.watch else None,
            )
        if features.BACKWARD.is_usable(self._log):
            listeners["backward_runs"] = _listener_for(Call.BACKWARD)
        return listeners

    def from_the_start(self) -> dict[str, Listener | CustomPatch]:
        listeners: dict[str, Listener | CustomPatch] = {
            "threads_set": _watched(lambda watch, *_: watch.recorder.note_setting("threads", is_made_here=True)),
            "anomaly_mode_set": _watched(lambda watch, *_: watch.recorder.note_setting("anomaly", is_made_here=True)),
        }
        if features.LOADER_WORKERS.is_usable(self._log):
            listeners["worker_starts"] = _worker_starts
        if features.OPTIMIZERS.is_usable(self._log):
            listeners["optimizer_made"] = _watched(self._optimizer_made)
            listeners["optimizer_steps"] = CustomPatch(
                lambda _, base, __: self._wrap_steps(*program.with_subclasses(base))
            )
            listeners["gradients_zeroed"] = _listener_for(Call.ZERO_GRAD)
        return listeners

    def under_way(self) -> dict[str, Listener | CustomPatch]:
        return {"range_begins": self._range_begins, "range_ends": self._range_ends}

    def _optimizer_made(self, watch: Watch, args: Arguments, _: Keywords) -> End:
        watch.detector.optimizers.add(args[0])
        return lambda *_: self._wrap_steps(type(args[0]))

    def _wrap_steps(self, *kinds: type) -> None:
        """Wrap `step` around torch's own wrapper, which a class of optimizer gets when its first instance is made."""
        for kind in kinds:
            if getattr(step := vars(kind).get("step"), "hooked", False) and not patch_of(step):
                self._patches.wrap(kind, "step", _listener_for(Call.OPTIMIZER))

    def _range_begins(self, args: Arguments, _: Keywords) -> None:
        call = _CALL_OF_RANGE.get(str(args[0].name).partition("#")[0])
        if call and (end := _listener_for(call)((entry_points.stepping_optimizer(),), {})):
            self._ranges[id(args[0])] = end

    def _range_ends(self, args: Arguments, _: Keywords) -> None:
        if end := self._ranges.pop(id(args[0]), None):
            end(None, args[2] if len(args) > 2 else None)

    def _hook_the_compiler(self, all_patches: Patches, owner: Any, name: str) -> None:
        if features.COMPILER.is_usable(self._log):
            on_compiled_call(all_patches, owner, name, _enter_compiled)
        elif current.watch:
            current.watch.stop_following_modules()

    def _generation_begins(self, watch: Watch, args: Arguments, kwargs: Keywords) -> End | None:
        if self._evaluating:
            self._evaluating.pop()(None, _Superseded())
        settings = kwargs.get("generation_config"), getattr(args[0], "generation_config", None)
        asked = kwargs.get("num_return_sequences"), *(getattr(each, "num_return_sequences", None) for each in settings)
        return watch.begin_generation((args, kwargs), next((count for count in asked if type(count) is int), 1))

    def _lightning_evaluates(self, watch: Watch, args: Arguments, _: Keywords) -> End | None:
        if not (end := _lightning_step_begins(args)):
            return None
        self._evaluating[:] = [end]
        return lambda result, error: self._evaluating.pop()(result, error) if self._evaluating else None

    def _prepared_loader_starts(self, watch: Watch, args: Arguments, _: Keywords) -> End | None:
        if (base := vars(args[0]).get("base_dataloader")) is None:
            return None
        loader = LoaderStandIn(base, is_split=bool(vars(args[0]).get("split_batches")))
        if end := _listener_for(Call.LOADER)((loader,), {}):
            end(None, None)
        return lambda generator, error: None if error else Instead(self._batches(generator, loader))


class _Batches:
    """Stands in for the generator of a loader that Accelerate has prepared, so that its fetches are timed."""

    def __init__(self, generator: Any, loader: LoaderStandIn) -> None:
        self.resume, self.loader = generator.__next__, loader

    def __iter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "resume").__self__, name)


def _prepared_batch_fetched(watch: Watch, args: Arguments, _: Keywords) -> End | None:
    return _listener_for(Call.FETCH)((args[0].loader,), {})


def _lightning_trains(watch: Watch, args: Arguments, _: Keywords) -> End | None:
    is_only_forward = getattr(getattr(args[0], "lightning_module", None), "automatic_optimization", False)
    return _lightning_step_begins(args) if is_only_forward else None


def _lightning_step_begins(args: Arguments) -> End | None:
    model = getattr(args[0], "lightning_module", None)
    return None if model is None else _listener_for(Call.FORWARD)((model, *args[1:]), {})


def _profiler_starts(args: Arguments, _: Keywords) -> None:
    if (watch := current.watch) and not profiler.is_ours_starting():
        if current.session:
            current.session.refuse_another_profiler()
        watch.windows.yield_to_program()
        kineto.end_abandoned()
        if activities := profiler.activities_among(args):
            gpu_tracing.note_programs_profiler(watch.recorder.log, traces_gpu="CUDA" in activities)


def _tensors_swapped(args: Arguments, _: Keywords) -> Instead | None:
    is_recording = current.watch and current.watch.windows.may_refer_to_tensors
    if len(args) != 2 or not (is_recording or kineto.has_abandoned()):
        return None
    with graph_captures.held_off():  # this also keeps a window from closing meanwhile
        return Instead(None) if swapping.swap(*args) else None


def _enter_compiled(region: object) -> Callable[[], None]:
    return current.watch.compiled.enter(region) if current.watch else lambda: None


def _worker_starts(args: Arguments, _: Keywords) -> End | None:
    watch, current.watch = current.watch, None  # a worker is not a process that steps
    parent, loader = multiprocessing.parent_process(), entry_points.loader_of_worker(args)
    sampler = watch and watch.recorder.new_worker_sampler(
        parent.pid if parent else None, loader, entry_points.worker_loop_code()
    )
    if not sampler:
        return None

    def end(*_: object) -> None:
        sampler.stop()
        sampler.log.flush()

    sampler.start()
    return end
