"""The small tables by which ranks are compared."""

from collections.abc import Iterator

from stepscope.derive.launches import Launches
from stepscope.derive.nesting import Tree
from stepscope.derive.timeline import Timeline
from stepscope.store.recording import Recording
from stepscope.store.writer import Columns


def rank_tables(recording: Recording, tree: Tree, launches: Launches, timeline: Timeline) -> Iterator[tuple[str, Columns]]:
    yield from ()
