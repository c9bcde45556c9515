"""Finds out about tensors that a capture describes only in part."""

import numpy as np

from stepscope.costs.evaluation import Hint
from stepscope.costs.kernel_names import element_type
from stepscope.ingest.derive.launches import Launches
from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.recording import Inputs, Recording
from stepscope.store.arrays import Array, per_used_value, pick, where_value

_TYPES = ("float16", "bfloat16", "float32", "float64")


def hints(recording: Recording, launches: Launches | None) -> tuple[list[Hint | None], Array]:
    """The distinct hints, and for each event its place among them. The last is None, for the place -1."""
    events, work = recording.events, recording.device_events
    known = [*(Hint(0, 0, dtype) for dtype in _TYPES), *(Hint(*each) for each in recording.tensor_lists)]
    place = np.full(len(events), -1, np.int32)
    if not (work or recording.list_calls):
        return [*known, None], place
    lacks_types = where_value(recording.inputs, events.inputs, _lacks_types)
    if launches:
        rows = np.flatnonzero(pick(lacks_types, launches.operator, False))
        named = per_used_value(recording.names, work.code[rows], _place_of_type, -1)
        rows, named = rows[named >= 0], named[named >= 0]
        longest_last = np.argsort((work.end - work.start)[rows])
        place[launches.operator[rows[longest_last]]] = named[longest_last]
    if recording.list_calls:
        rows = np.flatnonzero(lacks_types)
        call = nest(recording.list_calls).innermost().at(events.thread[rows], events.start[rows])
        place[rows[call >= 0]] = len(_TYPES) + recording.list_calls.code[call[call >= 0]]
    return [*known, None], place


def _lacks_types(inputs: Inputs) -> bool:
    """NVTX markers give no types, and torch gives none for a list."""
    return bool(inputs.shapes) and (not (inputs.types or "").strip('[]", ') or "TensorList" in (inputs.types or ""))


def _place_of_type(kernel: str) -> int:
    dtype = element_type(kernel)
    return _TYPES.index(dtype) if dtype else -1
