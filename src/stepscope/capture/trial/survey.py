"""The first run of `stepscope tune`: while the program is recorded, this notes what it uses and where that is set."""

import inspect
import json
import os
import platform
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepscope.capture.compiling.compilations import compiler
from stepscope.capture.process.log import now
from stepscope.capture.process.patch_table import PATCHES, PatchScope
from stepscope.capture.process.patches import End, Patches
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import batches, cuda, entry_points, program
from stepscope.capture.trial import anatomy
from stepscope.capture.trial.models import Models, tensors_in
from stepscope.capture.trial.samples import padding_of, rows_in
from stepscope.capture.trial.seeds import is_seeded_by_the_program, random_state
from stepscope.capture.trial.sites import CallRegister, current_site, is_module_called_directly, user_stack
from stepscope.capture.windows.step_detector import Progress, StepBoundary, StepSource
from stepscope.contract import layout
from stepscope.contract.layout import Call
from stepscope.contract.machine import granted_cores
from stepscope.contract.trials import (
    SURVEY,
    ModelCall,
    SeenCall,
    SeenLoader,
    SeenModel,
    SeenOptimizer,
    Site,
    Survey,
    TrialPlan,
)

_CALLS_CHECKED_FOR_DRAWS = 4
_FIRST_GPU_WITH_TF32 = 8
_NOTICEABLE_WAIT = 0.06
_BATCHES_PER_WORKER = 10
# The attributes that are noted of an object once it has been made.
_ATTRIBUTES = {
    "loader": ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "batch_size", "drop_last"),
    "training_arguments": (
        "optim",
        "gradient_checkpointing",
        "torch_empty_cache_steps",
        "use_cpu",
        "per_device_eval_batch_size",
        "dataloader_drop_last",
    ),
    "lightning_trainer": ("precision", "gradient_clip_val"),
    "data_parallel": ("gradient_as_bucket_view",),
}
_CONSTRUCTORS = (*_ATTRIBUTES, "optimizer", "anomaly_switch", "trainer")
_TAKE_ITEMS = ("tokenize", "pipeline", "encode")
_BATCHES_CHECKED_FOR_PADDING = 4


class Surveyor:
    """Observes the watch, and ends the recording once it has seen enough steps."""

    def __init__(self, plan: TrialPlan, patches: Patches, run: str, start_ns: int, stop: Callable[[], None]) -> None:
        self._plan, self._run, self._start_ns, self._stop = plan, run, start_ns, stop
        self._register, self._origins, self._models = CallRegister(), anatomy.Origins(), Models(patches)
        self._progress, self._first_call, self._first_end = Progress(), 0, 0
        self._held_up_ns = 0  # by the recording's windows
        self._cores = granted_cores()
        self._loop: list[Site] = []
        self._loaders: dict[int, list[SeenLoader]] = defaultdict(list)  # by their dataset
        self._optimizers: dict[int, SeenOptimizer] = {}
        self._living_optimizers = WeakObjects()
        self._model_calls: dict[int, dict[Site | None, ModelCall]] = defaultdict(dict)
        self._called_since_backward: set[int] = set()
        self._batch_sizes: dict[int, Counter[int]] = defaultdict(Counter)  # by model, in the steps that have ended
        self._batches_in_step: list[tuple[int, int]] = []  # each call's model and size
        self._parallel: set[int] = set()
        self._described: dict[int, SeenModel] = {}
        self._open: list[tuple[Call, int, int, int, ModelCall | None]] = []
        self._spent: Counter[tuple[str, int]] = Counter()  # within the loop, by what and on which object
        self._starting: set[int] = set()  # The loaders whose next batch is an epoch's first.
        self._checked: Counter[bool] = Counter()
        self._model_draws = False
        self._backward: Site | None = None
        self._state_before_forward: object = None
        self._ranks: dict[str, int] = {}
        self._always_reduces, self._is_over, self._faults_before = True, False, 0
        names = set(PATCHES[PatchScope.SETTINGS].values())
        patches.apply(PatchScope.SETTINGS, {name: partial(self._setting_made, name) for name in names})
        patches.apply(PatchScope.TRIAL, {"module_made": self._origins.module_made})

    def call_begins(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        key, model_call, self._first_call = 0, None, self._first_call or now()
        if call is Call.FORWARD:
            model_call = self._model_called(args, kwargs)
            self._state_before_forward = self._state_to_check()
        elif call is Call.BACKWARD:
            self._backward = current_site()
            self._called_since_backward.clear()
        elif call is Call.OPTIMIZER:
            key = id(entry_points.optimizer_among(args, kwargs))
        elif call in (Call.FETCH, Call.LOADER):
            key = id(batches.dataset_of(args[0]))
            for loader in self._loaders.get(key, ()):
                loader.starts += call is Call.LOADER
                loader.fetched_at = loader.fetched_at or current_site()
        self._open.append((call, key, now(), time.thread_time_ns(), model_call))

    def call_ended(self, call: Call, result: object) -> None:
        if not self._open:
            return
        begun, key, start, cpu_start, model_call = self._open.pop()
        self._spent[begun.name, key] += now() - start
        self._spent["calls", begun] += 1
        if self._open and self._open[-1][0] is Call.OPTIMIZER:  # Its closure is no part of the update.
            self._spent["OPTIMIZER", self._open[-1][1]] -= now() - start
        if begun in (Call.FETCH, Call.LOADER):
            self._spent["cpu", key] += time.thread_time_ns() - cpu_start
            if call is Call.LOADER or key in self._starting:
                self._spent["start", key] += now() - start
            (self._starting.add if call is Call.LOADER else self._starting.discard)(key)
            if call is Call.FETCH:
                self._batch_fetched(key, result)
        elif begun is Call.FORWARD:
            if self._state_before_forward and self._state_before_forward != random_state():
                self._model_draws = True
            if model_call:
                _follow_graph(model_call, result)
                _note_logits(model_call, result)

    def step_ended(self, source: StepSource, held_up_ns: int) -> None:
        self._held_up_ns += held_up_ns
        progress = self._progress
        if self._is_over or not progress.count(source, now()):
            return
        while self._batches_in_step:
            number, size = self._batches_in_step.pop()
            self._batch_sizes[number][size] += 1
        if progress.steps == 1:
            self._first_end, self._loop = now(), list(user_stack())[::-1]
            self._ranks = program.place_among_ranks()
            self._faults_before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            self._held_up_ns = 0
            self._spent.clear()
        if progress.steps == 2:  # The models may be gone by the time that a short program ends.
            self._describe_models()
        seconds = (now() - self._first_end - self._held_up_ns) / 1e9
        # A slow start is paid again by every trial, so the steps that follow it may as well take longer.
        scale = max(1, min((self._first_end - self._start_ns) / 2e9 / self._plan.enough[0][0], self._plan.most_stretch))
        is_about_to_train = self._living_optimizers and source[0] < StepBoundary.BACKWARD
        limits = self._plan.enough[-1:] if is_about_to_train else self._plan.enough
        # Workers deliver in bursts, so a trial of them needs several batches from each.
        waits = sum(self._spent["FETCH", key] for key in self._loaders) > _NOTICEABLE_WAIT * seconds * 1e9
        if waits and not is_about_to_train:
            limits = [(limits[0][0], max(limits[0][1], _BATCHES_PER_WORKER * min(self._cores, 16))), *limits[1:]]
        if any(seconds >= scale * least_seconds and progress.steps >= steps for least_seconds, steps in limits):
            # Compiling again comes in a burst, which a short trial would take for the rule.
            if compiler.repeats and seconds < scale * self._plan.enough[1][0]:
                return
            self._save(has_ended=False)
            self._stop()

    def finish(self) -> None:
        self._save(has_ended=True)

    def _setting_made(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if self._is_over or (name == "from_numpy" and args[0].dtype != "float64"):
            return None
        call = self._register.note(name, args[0] if name in (*_CONSTRUCTORS, *_TAKE_ITEMS) else None)
        call.calls_in_loop += self._progress.steps > 0
        call.settings |= {key: value for key, value in kwargs.items() if isinstance(value, bool | int | str)}
        if name == "generate":
            config = kwargs.get("generation_config") or getattr(args[0], "generation_config", None)
            call.settings.setdefault("use_cache", getattr(config, "use_cache", None))
        elif name == "anomaly_switch":
            call.settings["mode"] = bool(args[1] if len(args) > 1 else kwargs["mode"])
        elif name in _TAKE_ITEMS:
            call.most_items = max(call.most_items, _items_in(next(iter([*args[1:], *kwargs.values()]), None)))
            if name == "pipeline":
                call.settings["class"] = type(args[0]).__name__
            elif name == "encode" and not call.parameters:
                method = args[0].encode if hasattr(args[0], "encode") else args[0].predict
                call.parameters = list(inspect.signature(method).parameters)
        return partial(self._object_made, call, args[0]) if name in _CONSTRUCTORS else None

    def _object_made(self, call: SeenCall, made: Any, _: object, error: BaseException | None) -> None:
        if error:
            return
        for key in _ATTRIBUTES.get(call.name, ()):
            value = getattr(made, key, None)
            call.settings[key] = getattr(value, "value", value)
        call.parameters = list(inspect.signature(type(made).__init__).parameters)[1:]
        if call.name == "loader":
            known = self._loaders[id(made.dataset)]
            if not any(each.made is call for each in known):
                known.append(SeenLoader(call, isinstance(made.dataset, torch.utils.data.IterableDataset)))
        elif call.name == "trainer":
            call.settings["stacks_samples"] = getattr(made.data_collator, "__name__", "") == "default_data_collator"
        elif call.name == "optimizer":
            call.settings |= {key: made.defaults.get(key) for key in ("fused", "foreach")}
            accepts: list[str] = [key for key in ("fused", "foreach") if key in call.parameters]
            self._optimizers[id(made)] = SeenOptimizer(call, type(made).__name__, accepts)
            self._living_optimizers.add(made)

    def _batch_fetched(self, dataset: int, batch: object) -> None:
        for loader in self._loaders.get(dataset, ()):
            loader.batches += 1
            if loader.batches <= _BATCHES_CHECKED_FOR_PADDING and (padding := padding_of(batch)):
                loader.padding.append(padding)

    def _model_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        module = args[0]
        if (number := self._models.number_of(module)[0]) is None:
            return None
        self._batches_in_step.append((number, rows_in(args, kwargs)))
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            self._parallel.add(number)
            self._always_reduces &= module.require_backward_grad_sync
        site = current_site()
        if (call := self._model_calls[number].get(site)) is None:
            call = self._model_calls[number][site] = ModelCall(site, is_module_called_directly())
        call.in_a_row += id(call) in self._called_since_backward
        self._called_since_backward.add(id(call))
        call.in_training += module.training
        call.in_inference_mode += torch.is_inference_mode_enabled()
        return call

    def _state_to_check(self) -> object:
        """Only the first calls of each loop are checked, since reading the generators would show in the window."""
        trains = self._progress.source[0] >= StepBoundary.BACKWARD
        self._checked[trains] += 1
        return random_state() if self._checked[trains] <= _CALLS_CHECKED_FOR_DRAWS and not self._model_draws else None

    def _describe_models(self) -> None:
        self._models.precision()
        optimizers = self._living_optimizers.living()
        for number, model in self._models.living().items():
            calls = list(self._model_calls[number].values())
            is_parallel = number in self._parallel
            self._described[number] = anatomy.describe(number, model, calls, is_parallel, self._origins, optimizers)

    def _save(self, has_ended: bool) -> None:
        if self._is_over or not self._progress.steps:
            return
        self._is_over = True
        if not has_ended:
            self._describe_models()
        for number, model in self._described.items():
            sizes = self._batch_sizes[number]
            model.batch_size = max(sizes, key=sizes.__getitem__, default=0)
            model.samples = sum(size * calls for size, calls in sizes.items())
        folder = Path(self._run, layout.process_name(os.getpid()))
        folder.mkdir()
        (folder / "draft").write_text(json.dumps(self._survey(has_ended), default=vars))
        (folder / "draft").replace(folder / SURVEY)

    def _survey(self, has_ended: bool) -> Survey:
        progress, spent, on_gpu = self._progress, self._spent, cuda.is_in_use()
        loop_ns = max(progress.ends[2] - self._first_end - self._held_up_ns, 1)
        for key, loaders in self._loaders.items():
            wait_ns = spent["FETCH", key] + spent["LOADER", key]
            for loader in loaders:
                loader.wait_share, loader.start_share = wait_ns / loop_ns, spent["start", key] / loop_ns
                loader.cpu_share = spent["cpu", key] / max(wait_ns, 1)
        for key, optimizer in self._optimizers.items():
            optimizer.share = spent["OPTIMIZER", key] / loop_ns
        device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved) if on_gpu else None
        is_recent_gpu = on_gpu and torch.cuda.get_device_capability(device)[0] >= _FIRST_GPU_WITH_TF32
        cudnn = torch.backends.cudnn
        return Survey(
            step_source=progress.source,
            steps=progress.steps,
            has_ended=has_ended,
            setup_ns=(self._first_call or self._first_end) - self._start_ns,
            lead_ns=self._first_end - self._start_ns,
            loop_ns=loop_ns,
            rank=self._ranks.get("rank", 0),
            world_size=self._ranks.get("world_size", 0),
            cores=self._cores,
            threads=torch.get_num_threads(),
            device_type="cuda" if on_gpu else "cpu",
            device_uuid=str(getattr(torch.cuda.get_device_properties(device), "uuid", "")) if on_gpu else "",
            has_bfloat16=is_recent_gpu if on_gpu else _has_bfloat16_cores(),
            has_tf32=is_recent_gpu,
            tunes_cudnn=bool(cudnn.benchmark or cudnn.deterministic or torch.are_deterministic_algorithms_enabled()),
            precision=self._models.precision(),
            host_bytes=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            device_bytes=torch.cuda.max_memory_reserved(device) if on_gpu else 0,
            device_free_bytes=torch.cuda.mem_get_info(device)[0] if on_gpu else 0,
            loop=self._loop,
            backward=self._backward,
            backwards_per_step=spent["calls", Call.BACKWARD] / max(progress.steps - 1, 1),
            always_reduces=self._always_reduces,
            page_faults=resource.getrusage(resource.RUSAGE_SELF).ru_minflt - self._faults_before,
            compiles=compiler.count > 0,
            compile_ns=compiler.total_ns,
            recompilations=compiler.repeats,
            is_seeded=is_seeded_by_the_program(),
            model_draws=self._model_draws,
            calls=list(self._register.calls.values()),
            loaders=[loader for loaders in self._loaders.values() for loader in loaders],
            optimizers=list(self._optimizers.values()),
            models=list(self._described.values()),
        )


def _has_bfloat16_cores() -> bool:
    """On x86, oneDNN also claims bfloat16 where it only emulates it, more slowly than float32."""
    if platform.machine() == "aarch64":
        return bool(torch._C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()


def _items_in(inputs: object) -> int:
    """Count the inputs in a list of them. A single one has none, and a stream any number."""
    if isinstance(inputs, str | bytes | Mapping):
        return 0
    is_stream = isinstance(inputs, Iterable | torch.utils.data.Dataset)
    return len(inputs) if isinstance(inputs, list | tuple) else sys.maxsize if is_stream else 0


def _note_logits(call: ModelCall, result: object) -> None:
    if isinstance(result, Mapping):
        call.returns_a_loss |= "loss" in result
        if isinstance(logits := result.get("logits"), torch.Tensor) and logits.dim() == 3:
            call.logit_positions = max(call.logit_positions, logits.shape[1])


def _follow_graph(call: ModelCall, result: object) -> None:
    """Count whether the call built a graph, and later whether backward went through it."""

    def differentiated(_: object) -> None:
        call.differentiated += 1

    nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn]
    call.with_graph += bool(nodes)
    call.returns_a_tensor = isinstance(result, torch.Tensor)
    for node in nodes if not call.differentiated else ():
        node.register_prehook(differentiated)
