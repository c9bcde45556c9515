"""The names that programs commonly give to a step and its parts."""

import re

from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array, where_value


def _label(words: str) -> re.Pattern[str]:
    return re.compile(rf"\W*(?:{words})\W*", re.IGNORECASE)


STEP_LABEL = _label(r"(?:train(?:ing)?[ _-]?)?(?:step|iter|iteration|batch)[\W_]{0,3}\d{0,18}")
INPUT_LABEL = _label(r"data[ _-]?load(?:ing|er)?|load[ _-]?(?:data|batch)|(?:get|next)[ _-]?batch")
FORWARD_LABEL = _label(r"forward(?:[ _-]?pass)?|fwd")
BACKWARD_LABEL = _label(r"(?:loss\.)?backward(?:[ _-]?pass)?|bwd")
OPTIMIZER_LABEL = _label(r"optimizer|opt(?:im|imizer)?[ ._-]?step")


def named(recording: Recording, prefix: str) -> Array:
    return where_value(recording.names, recording.events.code, lambda name: name.startswith(prefix))


def labelled(recording: Recording, label: re.Pattern[str]) -> Array:
    events = recording.events
    chosen: Array = where_value(recording.names, events.code, label.fullmatch) & (events.kind == EventKind.ANNOTATION)
    return chosen
