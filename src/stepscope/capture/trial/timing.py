"""A timed trial: it runs as many steps as the launcher asks for, says how long they took, and waits."""

import contextlib
import hashlib
import json
import os
import resource
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import torch

from stepscope.capture import current
from stepscope.capture.compiling.compilations import compiler
from stepscope.capture.process.log import now
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import Patches
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import cuda, program
from stepscope.capture.trial.evidence import Sampled
from stepscope.capture.trial.models import Models, unwrapped
from stepscope.capture.trial.overrides import Overrides
from stepscope.capture.trial.own_time import OwnTime
from stepscope.capture.trial.samples import RowSamples, rows_in, sample_of_results
from stepscope.capture.trial.seeds import replaced_by
from stepscope.capture.trial.sites import format_stack, user_variable, user_variables
from stepscope.capture.windows.step_detector import StepSource
from stepscope.contract.layout import Call
from stepscope.contract.trials import Evidence, Lap, LoaderQueue, Override, TrialPlan, ValueSample


class TimedTrial:
    """Observes the watch. In a job of several ranks all make the change, and the first alone reports."""

    def __init__(self, plan: TrialPlan, patches: Patches) -> None:
        self._plan, self._source = plan, tuple(plan.step_source)
        self._models, self._optimizers = Models(patches), WeakObjects()
        self._overrides = Overrides([Override(**each) for each in plan.overrides], patches)
        self._sampled = Sampled(plan.nudge)
        self._loader_workers: set[tuple[int, bool]] = set()
        self._has_new_optimizer = self._has_optimizer = False
        self._steps = self._calls_in_step = self._compile_ns = 0
        self._samples = self._samples_in_step = 0
        self._lap_start, self._lap_ends_at = _clocks(), plan.warmup_steps
        self._lap_samples = 0, 0  # Those before the lap, and those that it should have.
        self._rows = RowSamples()
        self._results: dict[str, dict[str, ValueSample | None]] = {}
        self._queue, self._own = _Queue(), OwnTime()
        self._counted_model, self._samples_per_step = plan.counted or (-1, 1)
        self._launcher: TextIO | None = None
        self._reporter: int | None = None  # The process that has connected, which a forked child is not.
        self._models.follow_twins(patches)
        patches.apply(PatchScope.SETTINGS, {"optimizer": self._optimizer_made})
        patches.apply(
            PatchScope.TRIAL,
            {"workers_asked": self._queue.fetches_from, "stack_noted": replaced_by(lambda _: format_stack)},
        )

    def call_begins(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_new = False
        if call is Call.FORWARD:
            number, is_new = self._models.number_of(args[0])
            if number is not None and is_new:
                self._change_model(number, args[0])
            if number == self._counted_model:
                self._samples_in_step += rows_in(args, kwargs)
            if self._plan.samples_rows and self._steps < self._plan.warmup_steps:
                self._rows.call_begins(type(args[0]).__name__ if number is None else str(number), args, kwargs)
        elif call is Call.BACKWARD:
            self._sampled.add_loss(args[0])
        elif call is Call.LOADER and isinstance(args[0], torch.utils.data.DataLoader):
            self._loader_workers.add((args[0].num_workers, args[0].persistent_workers))
        if is_new or (self._has_new_optimizer and call in (Call.FORWARD, Call.BACKWARD, Call.OPTIMIZER)):
            self._has_new_optimizer = False
            self._sampled.meet(self._models.with_twins(), self._optimizers.living())

    def call_ended(self, call: Call, result: object) -> None:
        if call is Call.FORWARD:
            if self._steps < self._plan.warmup_steps or self._steps % self._plan.steps_between_outputs == 0:
                self._sampled.add_output(self._steps, self._calls_in_step, result)
            self._rows.call_ended(result)
            self._calls_in_step += 1
        elif call is Call.OPTIMIZER:
            self._has_optimizer = True
            self._count_update()

    def step_ended(self, source: StepSource, held_up_ns: int) -> None:
        if source != self._source:
            return
        # A larger batch counts as several steps, so that every version's laps hold the same samples.
        self._samples += self._samples_in_step or self._samples_per_step
        self._steps, self._calls_in_step, self._samples_in_step = self._samples // self._samples_per_step, 0, 0
        if self._plan.samples_variables and self._steps <= self._plan.warmup_steps:
            self._sampled.add_variables(self._steps, user_variables())
        if not self._has_optimizer:
            self._count_update()
        if self._lap_ends_at and self._steps >= self._lap_ends_at:
            if self._reports():
                self._end_lap()
            else:
                self._lap_ends_at = 0

    def finish(self) -> None:
        """The launcher learns of the program's end from its process."""

    def _change_model(self, number: int, called: torch.nn.Module) -> None:
        try:
            self._overrides.meet(number, called, unwrapped(called))
        except Exception:  # The watch would swallow it, and the trial would go on without its change.
            traceback.print_exc()
            os._exit(1)

    def _optimizer_made(self, args: tuple[Any, ...], _: object) -> Any:
        def made(_: object, error: BaseException | None) -> None:
            if error is None:
                self._optimizers.add(args[0])
                self._has_new_optimizer = True

        return made

    def _count_update(self) -> None:
        if self._sampled.count_update():
            self._sampled.add_weights("early", self._models.with_twins(), self._optimizers.living())

    def _reports(self) -> bool:
        if self._reporter is None and not program.place_among_ranks().get("rank"):
            self._reporter = os.getpid()
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(None)  # The program may have set a default.
            connection.connect(self._plan.socket)
            self._launcher = connection.makefile("rw")
            if current.watch:
                self._own.follow(current.watch)
        return self._reporter == os.getpid()

    def _end_lap(self) -> None:
        own_ns = self._own.take()
        if cuda.is_in_use():
            for device in range(torch.cuda.device_count()):
                if torch.cuda.memory_reserved(device):
                    torch.cuda.synchronize(device)
        elapsed = [after - before for before, after in zip(self._lap_start, _clocks(), strict=True)]
        before, self._compile_ns = self._compile_ns, compiler.total_ns
        compile_ns, threads = self._compile_ns - before, threading.active_count()
        queue, (samples_before, wanted) = self._queue.end_lap(), self._lap_samples
        # Workers that cannot keep up set the pace, and go on while the steps are being followed.
        ns = elapsed[0] - (0 if queue and not queue.ready_after else own_ns)
        if wanted:  # A short batch, as at the end of an epoch, shifts the later ones across the laps' ends.
            ns = ns * wanted // (self._samples - samples_before)
        else:
            self._sample_results()
        steps = self._ask(Lap(ns, compile_ns, elapsed[1], elapsed[2], threads, queue))
        while not steps:
            steps = self._ask(self._evidence())
        self._queue.begin_lap()
        self._own.take()
        self._lap_samples = self._samples, steps * self._samples_per_step
        self._lap_start, self._lap_ends_at = _clocks(), self._lap_ends_at + steps

    def _sample_results(self) -> None:
        results = self._results[str(self._samples)] = {}
        for name in self._plan.result_names:
            with contextlib.suppress(LookupError):
                results[name] = sample_of_results(user_variable(name))

    def _ask(self, message: Lap | Evidence) -> int:
        assert self._launcher
        print(json.dumps(message, default=vars), file=self._launcher, flush=True)
        if not (answer := self._launcher.readline()):
            os._exit(1)  # The launcher has gone, and the program must not run on.
        return int(answer)

    def _evidence(self) -> Evidence:
        self._sample_results()
        self._sampled.add_weights("last", self._models.with_twins(), self._optimizers.living())
        peak_bytes, device_share = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0.0
        if cuda.is_in_use():
            device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_allocated)
            peak_bytes = torch.cuda.max_memory_allocated(device)
            device_share = peak_bytes / torch.cuda.get_device_properties(device).total_memory
        return Evidence(
            losses=self._sampled.losses(),
            outputs=self._sampled.outputs(),
            variables=self._sampled.variables,
            weights=self._sampled.weights(),
            hyperparameters=self._sampled.hyperparameters,
            has_optimizer=self._has_optimizer,
            precision=self._models.precision(),
            loader_workers=sorted(self._loader_workers),
            peak_bytes=peak_bytes,
            device_share=device_share,
            loaded_files=_digests_of_loaded(self._plan.changed_files),
            rows=self._rows.rows,
            has_padding=self._rows.has_padding,
            results=self._results,
        )


class _Queue:
    """Follows the queue of a loader's workers. Batches that they made before a lap began would make it look quick."""

    def __init__(self) -> None:
        self._iterator: Callable[[], Any] = lambda: None
        self._at_start: tuple[int, int] | None = None

    def fetches_from(self, args: tuple[Any, ...], _: object) -> None:
        if args[0] is not self._iterator() or not args[0]._rcvd_idx:
            self._iterator, self._at_start = weakref.ref(args[0]), None

    def begin_lap(self) -> None:
        self._at_start = self._state()

    def end_lap(self) -> LoaderQueue | None:
        before, after = self._at_start, self._state()
        return (
            LoaderQueue(after[0] - before[0], before[1], after[1])
            if before and after and after[0] > before[0]
            else None
        )

    def _state(self) -> tuple[int, int] | None:
        """Return how many batches have been fetched in this epoch, and how many lie ready."""
        iterator = self._iterator()
        if (
            iterator is None
            or iterator._send_idx - iterator._rcvd_idx < iterator._prefetch_factor * iterator._num_workers
        ):
            return None
        queues = {iterator._data_queue, iterator._worker_result_queue}
        out_of_order = sum(len(task) > 1 for task in iterator._task_info.values())
        return iterator._rcvd_idx, sum(each.qsize() for each in queues) + out_of_order


def _clocks() -> tuple[int, int, int]:
    return now(), time.thread_time_ns(), time.process_time_ns()


def _digests_of_loaded(names: list[str]) -> list[str]:
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    paths = [Path(file) for file in files if isinstance(file, str) and os.path.basename(file) in names]
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.is_file()]
