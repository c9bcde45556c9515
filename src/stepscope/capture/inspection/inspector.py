"""Samples the values that a step names, returns and gives to modules, so that two steps can be compared."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stepscope.capture.inspection.padding import PaddingCounter
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.user_code import Site, innermost_user_frame, is_ours, is_users, site_of
from stepscope.capture.torch_internals import batches, live_objects, profiler, tensors, values
from stepscope.capture.torch_internals.event_tree import LOOK, DataFlow, Serials
from stepscope.capture.torch_internals.values import Reading
from stepscope.contract.machine import free_memory

_MOST_SAMPLES = 2_000  # in a step
_MOST_LOOKING_NS = 1_000_000_000  # in a step
_MOST_RETURNS = 2_000
_LONG_ENOUGH_NS = 50_000  # A shorter line or call has made nothing that is worth saving.
_FEWEST_ELEMENTS = 16  # of a tensor that a line names
_FEWEST_RETURNED = 64  # Fewer elements than this can be equal by chance.
# This code reads tensors' memory without an operator.
_READS_MEMORY = re.compile(
    r"/(safetensors|triton/runtime|cupy|numba)/|torch/(serialization|cuda/graphs|utils/dlpack)\.py"
)
_HANDS_MEMORY_OVER = ("__reduce_ex__", "__dlpack__", "__cuda_array_interface__", "reduce_tensor")


class _Sampled(NamedTuple):
    look: int
    address: int
    stretch: tuple[int, int]
    is_input: bool
    values: Any  # a `Reading`, or the copy on a device until the window closes


class Inspector:
    """Hears of lines, calls and modules from the tracer. It keeps no tensor of the program's, and reads no variable."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._padding = PaddingCounter()
        self._samples: list[_Sampled] = []
        self._returns: list[tuple[int, int, str, Site, int]] = []
        self._step_ends: list[int] = []
        self._unseen_reads: list[int] = []
        self._seen: set[tuple[int, int]] = set()
        self._begun: dict[int, int] = {}  # when each call began, by its frame's id
        self._looks = self._samples_before = self._looking_ns = 0
        self._last_event = now()

    def user_code_runs(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._begun[id(frame)] = now()
        elif event == "return":
            self.call_returns(frame, argument)
        elif event == "line" and now() - self._last_event > _LONG_ENOUGH_NS and self._may_look():
            with self._looking():
                # Reading a frame's variables would change what `locals()` holds, and can undo another thread's stores.
                for tensor in filter(values.is_plain, live_objects.young_tensors()):
                    if tensor.numel() >= _FEWEST_ELEMENTS and values.identity(tensor) not in self._seen:
                        self._sample(tensor)
        self._last_event = now()

    def follows_library_call(self, frame: FrameType) -> bool:
        """Note a call of a library, and say whether `call_returns` is to hear of its end."""
        if _reads_memory(frame.f_code):
            self._unseen_reads.append(now())
        is_followed = bool(frame.f_back and is_users(frame.f_back.f_code.co_filename) and _may_compute(frame.f_code))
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

    def result(self, events: Iterable[Any]) -> dict[str, object]:
        """Return the content of the window's file. `events` are the roots of torch's tree."""
        flow, with_devices, digests = DataFlow(events), values.can_read_devices(), Serials({0: 0})
        samples = []
        with tensors.unobserved():
            for look, address, stretch, is_input, held in self._samples:
                if look in flow.look_times and (type(held) is Reading or with_devices):
                    digest, *facts = held if type(held) is Reading else values.read(held)
                    samples.append((flow.look_times[look], address, *stretch, digests[digest], *facts, is_input))
            padding = self._padding.result(with_devices)
        on_device = values.free_on_device()
        return {
            **flow.rows(),
            "samples": samples,
            "returns": [(*call, digests[digest]) for *call, digest in self._returns],
            "padding": padding,
            "step_ends": self._step_ends,
            "unseen_reads": self._unseen_reads,
            "on_gpu": on_device is not None,
            "free_bytes": _free_on_host(self._log.sharers) if on_device is None else on_device,
        }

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
        address, stretch, copy = values.sample(tensor)
        reading = values.read(copy) if copy.is_cpu else None
        self._samples.append(_Sampled(self._looks, address, stretch, is_input, reading or copy))
        return reading


def _free_on_host(ranks: int) -> int | None:
    return max(round(free / ranks), 0) if math.isfinite(free := free_memory()) else None


def _digest_of_scalar(value: object) -> int | None:
    """Return None for an object that cannot be compared."""
    return hash(repr(value)) if value is None or type(value) in (bool, int, float, str) else None


@cache
def _reads_memory(code: CodeType) -> bool:
    return code.co_name in _HANDS_MEMORY_OVER or bool(_READS_MEMORY.search(code.co_filename))


@cache
def _may_compute(code: CodeType) -> bool:
    """The data flow already tells what torch's own functions do."""
    return not (is_ours(code.co_filename) or "/torch/" in code.co_filename)
