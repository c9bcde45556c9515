"""Finds the lines that keep what a step makes, over a window of three steps.

Two steps show which containers grow. In the last, their lengths are looked at after each of the user's lines.
"""

import gc
import sys
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from stepscope.capture.memory.storages import StorageTracker
from stepscope.capture.process.log import now
from stepscope.capture.torch_internals import program, tensors
from stepscope.capture.torch_internals.live_objects import first_items, instances, objects_in
from stepscope.capture.tracing.line_log import LineLog

# A step's results often live until the next has ended, so only from the second on does a healthy loop stay level.
STEPS = 3

_CONTAINERS = (list, dict, deque, set)
_MOST_CONTAINERS = 16
_MOST_ITEMS = 1000
_MOST_NODES = 200_000
_BYTES_PER_NODE = 500  # about what autograd's record of one operator takes


class _GrowingContainer:
    def __init__(self, container: Any, kind: type[Any]) -> None:
        self.container, self.kind = container, kind
        self.length = kind.__len__(container)  # `len` would run a subclass's code
        self.added: Counter[int] = Counter()  # items, by the place of the line


class LeakFinder:
    def __init__(self, storages: StorageTracker) -> None:
        """`storages` must hold a census of what was there before the window."""
        self._storages, self._opened = storages, now()
        self._lengths = {id(each): kind.__len__(each) for each, kind in _containers()}
        self._growing: list[_GrowingContainer] = []
        self._lines: LineLog | None = None
        self._first_node = program.autograd_nodes_made()
        self._node_counts: list[int] = []  # how many nodes had been made at the end of a line
        self._node_places: list[int] = []
        self.last_step_ns = -1

    def step_ended(self, steps: int, lines: LineLog) -> None:
        if steps == STEPS - 2:
            self._first_node = program.autograd_nodes_made()
        elif steps == STEPS - 1:
            self._follow_lines(lines)

    def _follow_lines(self, lines: LineLog) -> None:
        # What was added may have been made before the window, so it is not weighed yet.
        grown = [
            (sum(map(_rough_size, _newest(each, kind, added))), each, kind)
            for each, kind in _containers()
            if (added := kind.__len__(each) - self._lengths.get(id(each), sys.maxsize)) > 0
        ]
        grown.sort(key=lambda found: -found[0])
        self._growing = [_GrowingContainer(each, kind) for size, each, kind in grown[:_MOST_CONTAINERS] if size]
        self._lengths, self._lines, self.last_step_ns = {}, lines, now()
        self._node_counts, self._node_places = [program.autograd_nodes_made()], [-1]
        lines.on_line = self._line_ended

    def result(self) -> list[dict[str, Any]]:
        if self._lines is None:
            return []
        self._lines.on_line = None
        found = []
        for growing in self._growing:
            if (added := growing.added.total()) > 0:
                place = growing.added.most_common(1)[0][0]
                held = _newest(growing.container, growing.kind, added)
                nodes = _graph_behind(map(tensors.node_of, filter(_is_tensor, held)))
                found.append(self._leak(place, type(growing.container).__name__, *self._weigh(held, nodes)))
        if link := self._link_between_steps():
            found.append(link)
        return found

    def _leak(self, place: int, holder: str, weight: int, on_gpu: bool, has_graph: bool) -> dict[str, Any]:
        site = self._lines.site_of(place) if self._lines and place >= 0 else None
        return {"site": site, "holder": holder, "bytes": weight, "on_gpu": on_gpu, "has_graph": has_graph}

    def _line_ended(self, place: int) -> None:
        for growing in self._growing:
            if sys.getrefcount(growing.container) <= 2:  # the program has let go of it, and so must we
                growing.container, growing.length = growing.kind(), 0
                growing.added.clear()
            if change := growing.kind.__len__(growing.container) - growing.length:
                growing.length += change
                growing.added[place] += change
        if (made := program.autograd_nodes_made()) != self._node_counts[-1]:
            self._node_counts.append(made)
            self._node_places.append(place)

    def _weigh(self, held: list[Any], nodes: list[Any]) -> tuple[int, bool, bool]:
        """Return the bytes that the window made among these, whether any are on a GPU, and whether there is a graph."""
        nodes = [node for node in nodes if (tensors.node_number(node) or 0) >= self._first_node]
        live = [*filter(_is_tensor, held), *(tensor for node in nodes for tensor in tensors.saved_by(node))]
        sizes = {
            (device, address): storage.nbytes()
            for tensor in live
            if all(known.seen > self._opened for known in self._storages.of(tensor))
            for storage, device, address in tensors.storages_of(tensor)
        }
        weight = sum(sizes.values()) + sum(map(sys.getsizeof, filter(_is_buffer, held))) + _BYTES_PER_NODE * len(nodes)
        return weight, any(device != tensors.HOST for device, _ in sizes), bool(nodes)

    def _link_between_steps(self) -> dict[str, Any] | None:
        """Find a line such as `total += loss`, which ties this step's graph to the last one's, and so to all before."""
        last_steps_node = self._node_counts[0]

        def step_of(node: Any) -> int:
            number = tensors.node_number(node)
            return -1 if number is None else (number >= self._first_node) + (number >= last_steps_node)

        (live,) = instances(program.Tensor)
        newest = [node for node in map(tensors.node_of, live) if node and step_of(node) == 2]
        for node in _graph_behind(newest):
            earlier = [each for each in tensors.earlier_nodes(node) if step_of(each) == 1] if step_of(node) == 2 else []
            if any(step_of(each) == 0 for each in islice(tensors.graph_behind(earlier), _MOST_NODES)):
                one_step = [each for each in _graph_behind([node]) if step_of(each) == 1]
                line = bisect_right(self._node_counts, tensors.node_number(node) or 0)
                place = self._node_places[line] if line < len(self._node_places) else -1
                return self._leak(place, "graph", *self._weigh([], one_step))
        return None


def _containers() -> list[tuple[Any, type[Any]]]:
    found = dict(zip(_CONTAINERS, instances(*_CONTAINERS), strict=True))
    # The collector does not list a dict that holds only numbers and arrays, but it does list that dict's holder.
    found[dict] += [each for each in gc.get_referents(*found[dict]) if type(each) is dict and not gc.is_tracked(each)]
    return list({id(each): (each, kind) for kind, containers in found.items() for each in containers}.values())


def _newest(container: Any, kind: type[Any], count: int) -> list[Any]:
    """List a container's last items, and what they hold."""
    last_first: Callable[[Any], Any] = set.__iter__ if kind is set else reversed if kind is dict else kind.__reversed__
    items = first_items(last_first, dict.values(container) if kind is dict else container, min(count, _MOST_ITEMS))
    return list(objects_in(items))


def _graph_behind(nodes: Iterable[Any]) -> list[Any]:
    return list(islice(tensors.graph_behind(nodes), _MOST_NODES))


def _rough_size(value: Any) -> int:
    if not _is_tensor(value):
        return sys.getsizeof(value) if _is_buffer(value) else 0
    graph = _BYTES_PER_NODE * _MOST_NODES if tensors.node_of(value) else 0
    return graph + sum(place.storage.nbytes() for place in tensors.storages_of(value))


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), program.Tensor)


def _is_buffer(value: object) -> bool:
    kind = type(value)
    return kind in (bytes, bytearray) or (kind.__module__, kind.__name__) == ("numpy", "ndarray")
