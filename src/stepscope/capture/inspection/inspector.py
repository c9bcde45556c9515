"""Samples the values that a step names, returns and gives to modules, so that two steps can be compared."""

import contextlib
import gc
import inspect
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stepscope.capture.inspection.padding import PaddingCounter
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.user_code import Site, innermost_user_frame, is_ours, is_users, site_of
from stepscope.capture.torch_internals import batches, live_objects, profiler, tensors, values
from stepscope.capture.torch_internals.event_tree import LOOK, DataFlow, Serials
from stepscope.capture.torch_internals.values import Reading, Sample
from stepscope.contract.machine import free_memory

_MOST_SAMPLES = 2_000  # in a step
_MOST_LOOKING_NS = 1_000_000_000  # in a step
_RECENT_INPUTS = 4
_MOST_RETURNS = 2_000
_LONG_ENOUGH_NS = 50_000  # A shorter line or call has made nothing that is worth saving.
_FEWEST_ELEMENTS = 16  # of a tensor that a line names
_FEWEST_RETURNED = 64  # Fewer elements than this can be equal by chance.
# These functions read their arguments' memory without an operator, or hand it to another thread.
_READS_ITS_ARGUMENTS = re.compile(
    r"torch/_tensor\.py:(__reduce_ex__|__dlpack__|__cuda_array_interface__|_typed_storage)$|:reduce_tensor$"
    r"|/safetensors/torch\.py:|/triton/runtime/jit\.py:run$|/queues?\.py:put$"
)
# These hand on a function, which may close over any tensor.
_RUNS_ELSEWHERE = re.compile(r"concurrent/futures/\w+\.py:submit$|/threading\.py:start$|/pool\.py:\w*(apply|map)\w*$")
_SHORTEST_OVERLAP = 16  # bytes


class _Sampled(NamedTuple):
    look: int
    is_input: bool
    sample: Sample  # without its values, unless they are on a device
    reading: Reading | None


class Inspector:
    """Hears of lines, calls and modules from the tracer. It keeps no tensor of the program's, and reads no variable."""

    def __init__(self, log: Log, has_other_threads: Callable[[], bool]) -> None:
        self._log, self._has_other_threads = log, has_other_threads
        self._padding = PaddingCounter()
        self._samples: list[_Sampled] = []
        self._returns: list[tuple[int, int, str, Site, int]] = []
        self._step_ends: list[int] = []
        self._unseen_reads: list[tuple[int, list[int] | None]] = []
        self._recent_inputs: deque[bytes] = deque(maxlen=_RECENT_INPUTS)
        self._inputs_overlap = False
        self._seen: set[tuple[int, ...]] = set()
        self._begun: dict[int, int] = {}  # when each call began, by its frame's id
        self._looks = self._samples_before = self._looking_ns = 0
        self._last_event, self._collections = now(), gc.get_count()[1:]

    def user_code_runs(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._begun[id(frame)] = now()
        elif event == "return":
            self.call_returns(frame, argument)
        elif event == "line" and now() - self._last_event > _LONG_ENOUGH_NS and self._may_look():
            with self._looking():
                # Reading a frame's variables would change what `locals()` holds, and can undo another thread's stores.
                for tensor in filter(values.is_plain, self._new_tensors()):
                    # Another thread could free a device's memory just as it is copied.
                    is_safe = tensor.is_cpu or not self._has_other_threads()
                    if is_safe and tensor.numel() >= _FEWEST_ELEMENTS and values.identity(tensor) not in self._seen:
                        self._sample(tensor)
        self._last_event = now()

    def follows_library_call(self, frame: FrameType) -> bool:
        """Note a call of a library, and say whether `call_returns` is to hear of its end."""
        code = frame.f_code
        if _is(_RUNS_ELSEWHERE, code):
            self._unseen_reads.append((now(), None))
        elif _is(_READS_ITS_ARGUMENTS, code):
            # The frame is a library's own. A queue or a kernel holds much else than what it is given now.
            given = [value for name, value in frame.f_locals.items() if name != "self" or "_tensor" in code.co_filename]
            with tensors.unobserved():
                self._unseen_reads.append((now(), values.addresses_of(live_objects.tensors_in(*given))))
        is_followed = bool(frame.f_back and is_users(frame.f_back.f_code.co_filename) and _may_compute(code))
        if is_followed:
            self._begun[id(frame)] = now()
        return is_followed

    def call_returns(self, frame: FrameType, result: object) -> None:
        start, end = self._begun.pop(id(frame), None), now()
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if start is None or end - start < _LONG_ENOUGH_NS or is_generator or not self._may_look():
            return
        readings, elements = [], 0
        with self._looking():
            for each in (values.dense_part(part) for _, part in batches.named_parts("", result)):
                if reading := self._sample(each) if values.is_plain(each) else values.read_array(each):
                    elements += math.prod(each.shape) * reading.is_varied
                readings.append(reading.digest if reading else _digest_of_scalar(each))
        if (caller := innermost_user_frame(frame.f_back)) and len(self._returns) < _MOST_RETURNS:
            is_telling = elements >= _FEWEST_RETURNED and None not in readings
            site = site_of(caller.f_code, caller.f_lineno)
            self._returns.append((start, end, frame.f_code.co_qualname, site, hash((*readings,)) if is_telling else 0))

    def module_called(self, frame: FrameType, is_outermost: bool) -> None:
        if is_outermost:
            self._padding.model_called(now())
        if not self._may_look():
            return
        variables = frame.f_locals  # The frame is torch's own.
        with self._looking():
            for name, tensor in batches.named_arguments(variables["self"], variables["args"], variables["kwargs"]):
                if values.is_plain(tensor):
                    self._padding.look_at(name, tensor, is_outermost)
                    is_input = is_outermost and not tensor.requires_grad
                    if is_input or values.identity(tensor) not in self._seen:
                        self._sample(tensor, is_input)
            for _, weight in tensors.registered_in(variables["self"])[:1]:  # Only a CPU is slowed by its denormals.
                if values.is_plain(weight) and weight.is_cpu and values.identity(weight) not in self._seen:
                    self._sample(weight)

    def step_ended(self) -> None:
        self._step_ends.append(now())
        self._samples_before, self._looking_ns = len(self._samples), 0
        self._seen.clear()

    def result(self, events: Iterable[Any], sees_every_read: bool) -> dict[str, object]:
        """Return the content of the window's file. `events` are the roots of torch's tree."""
        flow, with_devices, digests = DataFlow(events), values.can_read_devices(), Serials({0: 0})
        samples = []
        with tensors.unobserved():
            for look, is_input, sample, reading in self._samples:
                if look in flow.look_times and (reading or with_devices):
                    digest, *facts = reading or values.read(sample.values, sample.dtype)
                    samples.append(
                        (flow.look_times[look], sample.address, *sample.stretch, digests[digest], *facts, is_input)
                    )
            padding = self._padding.result(with_devices)
        on_device = values.free_on_devices()
        return {
            **flow.rows(),
            "samples": samples,
            "returns": [(*call, digests[digest]) for *call, digest in self._returns],
            "padding": padding,
            "step_ends": self._step_ends,
            "unseen_reads": self._unseen_reads,
            "sees_every_read": sees_every_read and not self._has_other_threads(),
            "inputs_overlap": self._inputs_overlap,
            "on_gpu": on_device is not None,
            "free_bytes": _free_on_host(self._log.sharers) if on_device is None else on_device,
        }

    def _new_tensors(self) -> list[Any]:
        """A collection since the last look has moved them on by one generation.

        One that has become old meanwhile is missed, and its line's result then counts as changing.
        """
        before, self._collections = self._collections, gc.get_count()[1:]
        return live_objects.young_tensors(0) + (live_objects.young_tensors(1) if before != self._collections else [])

    def _may_look(self) -> bool:
        has_room = len(self._samples) - self._samples_before < _MOST_SAMPLES
        return has_room and self._looking_ns < _MOST_LOOKING_NS and values.may_look()

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """Our operators run in a range, which keeps them out of the data flow and places the look within it."""
        start, self._looks = now(), self._looks + 1
        label = profiler.begin_range(LOOK, [self._looks])
        try:
            # torch refuses some tensors, such as a graph's stale output.
            with contextlib.suppress(RuntimeError), tensors.unobserved():
                yield
        finally:
            profiler.end_range(label)
            self._looking_ns += now() - start

    def _sample(self, tensor: Any, is_input: bool = False) -> Reading | None:
        """Take a sample, and return its reading unless that has to wait for a device."""
        self._seen.add(values.identity(tensor))
        if (sample := values.sample(tensor)).values is None:
            return None
        reading = values.read(sample.values, sample.dtype) if tensor.is_cpu else None
        if reading and is_input:
            self._note_input(sample.values)
        self._samples.append(
            _Sampled(self._looks, is_input, sample._replace(values=None) if reading else sample, reading)
        )
        return reading

    def _note_input(self, data: bytes) -> None:
        """Notice an input that goes on from an earlier one, as in a rollout whose results pass through Python."""
        for earlier in self._recent_inputs:
            end = earlier[len(earlier) // 2 :]
            is_telling = len(end) >= _SHORTEST_OVERLAP and end[8:] != end[:-8] and earlier != data
            self._inputs_overlap |= is_telling and end in data[:-1]
        self._recent_inputs.append(data)


def _free_on_host(ranks: int) -> int | None:
    return max(round(free / ranks), 0) if math.isfinite(free := free_memory()) else None


def _digest_of_scalar(value: object) -> int | None:
    """Return None for an object that cannot be compared."""
    return hash(repr(value)) if value is None or type(value) in (bool, int, float, str) else None


@cache
def _is(functions: re.Pattern[str], code: CodeType) -> bool:
    return bool(functions.search(f"{code.co_filename}:{code.co_name}"))


@cache
def _may_compute(code: CodeType) -> bool:
    """The data flow already tells what torch's own functions do."""
    return not (is_ours(code.co_filename) or "/torch/" in code.co_filename)
