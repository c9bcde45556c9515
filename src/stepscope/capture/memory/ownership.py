"""Says whose the blocks of a memory window are. torch's profiler only says when they come and go."""

import json
from pathlib import Path
from typing import Any

from stepscope.capture.memory.census import note_training_state, take_census
from stepscope.capture.memory.leaks import LeakFinder
from stepscope.capture.memory.storages import StorageTracker
from stepscope.capture.process.log import Log
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import allocators, cuda, entry_points, features, tensors
from stepscope.capture.torch_internals.live_objects import tensors_in
from stepscope.capture.torch_internals.program import Module
from stepscope.capture.tracing.line_log import LineLog
from stepscope.capture.tracing.module_paths import walk
from stepscope.contract import layout
from stepscope.contract.layout import Call, Category
from stepscope.contract.warnings import SAVED_TENSORS_UNSUPPORTED


class OwnershipTracker:
    """Takes a census as a window opens and closes, and in between classifies the tensors of each watched call."""

    def __init__(self, log: Log, finds_leaks: bool) -> None:
        """Take the first census. Do this just before torch's profiler starts."""
        self._log = log
        self._storages = StorageTracker()
        self._modules, self._optimizers = WeakObjects(), WeakObjects()
        self.count(is_last=False)
        self._leak_finder = LeakFinder(self._storages) if finds_leaks else None
        if finds_leaks and not features.SHOWS_SAVED_TENSORS:
            message = "This torch hides what autograd has saved, so a leak of graphs may have only its allocating line."
            log.notice(SAVED_TENSORS_UNSUPPORTED, message)
        self._history = allocators.AllocatorHistory(log) if self._has_snapshots() else None

    def end(self) -> None:
        if self._history:
            self._history.stop()

    def count(self, is_last: bool) -> None:
        with tensors.unobserved():
            modules, optimizers = take_census(self._storages, is_last)
        self._modules.add(*modules)
        self._optimizers.add(*optimizers)

    def call_begins(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call is Call.FORWARD:
            if issubclass(type(args[0]), Module) and id(args[0]) not in self._modules:
                self._modules.add(*(each for _, each in walk(args[0])))
            self._note_inputs(args[1:], kwargs)
        elif call is Call.BACKWARD:
            self._note_targets(args[:1])
        elif call is Call.OPTIMIZER:
            optimizer = entry_points.optimizer_among(args, kwargs)
            if issubclass(type(optimizer), tensors.Optimizer):
                self._optimizers.add(optimizer)

    def call_ended(self, call: Call, result: object) -> None:
        if call is Call.FETCH:
            self._note_inputs(result)
        elif call in (Call.BACKWARD, Call.OPTIMIZER):
            with tensors.unobserved():
                note_training_state(self._storages, self._modules.living(), self._optimizers.living())

    def step_ended(self, steps: int, lines: LineLog) -> None:
        if self._leak_finder:
            with tensors.unobserved():
                self._leak_finder.step_ended(steps, lines)

    def save(self, folder: Path, window: int, called: list[Any]) -> None:
        found: dict[str, Any] = {}
        if self._leak_finder:
            with tensors.unobserved():
                found = {"keepers": self._leak_finder.result(), "last_step_ns": self._leak_finder.last_step_ns}
        self.count(is_last=True)
        text = json.dumps(self._storages.result(called, self._modules.living()) | found, ensure_ascii=False)
        if self._log.has_room_for(len(text), "The census of tensors"):
            (folder / layout.window_memory(window)).write_text(text, "utf-8", "replace")
        # The program's own history can be gigabytes.
        if self._has_snapshots() and (self._history is None or self._history.is_ours):
            allocators.save_snapshot(self._log, layout.window_snapshot(window))

    def _has_snapshots(self) -> bool:
        return cuda.is_in_use() and features.GPU_HISTORY.is_usable(self._log)

    def _note_inputs(self, *values: object) -> None:
        with tensors.unobserved():
            for tensor in tensors_in(*values):
                if tensors.node_of(tensor) is None:
                    self._storages.note(tensor, Category.INPUTS)

    def _note_targets(self, losses: object) -> None:
        """Note a loss's inputs. It is often no module, so only the graph shows them. Readers drop what forward made."""
        with tensors.unobserved():
            for node in tensors.graph_behind(map(tensors.node_of, tensors_in(losses))):
                for tensor in tensors.saved_by(node):
                    if not tensor.requires_grad and not any(each.module for each in self._storages.of(tensor)):
                        self._storages.note(tensor, Category.INPUTS)
