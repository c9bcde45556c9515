"""The columns of `annotations` and `counters`."""

import math

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.ingest.derive.tables.events import input_columns, interval_columns, when_columns
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording
from stepscope.store.columns import Coded, Columns
from stepscope.store.intervals import covered


def annotation_columns(recording: Recording, timeline: StepTimeline) -> Columns:
    annotations, names = recording.annotations, list(recording.names)
    annotations.reorder(np.argsort(annotations.start, kind="stable"))
    return {
        "kind": Coded(annotations.kind, [kind.name.lower() for kind in AnnotationKind]),
        "name": Coded(annotations.code, names),
        "domain": Coded(annotations.domain, names),
        "thread": annotations.thread,
        **interval_columns(annotations),
        "paused_ns": covered(timeline.uncounted, annotations),
        **when_columns(timeline, *timeline.at(annotations.start)),
        **input_columns(recording, annotations.inputs),
    }


def counter_columns(recording: Recording, timeline: StepTimeline) -> Columns:
    counters, names = recording.counters, list(recording.names)
    counters.reorder(np.argsort(counters.start, kind="stable"))
    return {
        "time_ns": counters.start,
        "name": Coded(counters.code, names),
        "domain": Coded(counters.domain, names),
        "value": [None if math.isnan(value) else value for value in counters.value.tolist()],
        **when_columns(timeline, *timeline.at(counters.start)),
    }
