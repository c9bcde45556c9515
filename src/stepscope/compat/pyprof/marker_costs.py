"""Costs the lines that PyProf itself wrote, by making a capture of their markers and reading that as any other.

The lines have no times, so which kernels belong to one call has to be inferred.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from stepscope.compat.pyprof.kernel_lines import KernelLine
from stepscope.compat.pyprof.parse import kernels_in
from stepscope.compat.scratch_database import scratch_database
from stepscope.contract.layout import AnnotationKind
from stepscope.costs.kernel_names import multiplies_matrices
from stepscope.ingest.formats.nvidia import activity
from stepscope.ingest.formats.nvidia.nvtx import RangeOrigin, add_ranges, ranges_of
from stepscope.ingest.formats.nvidia.sqlite import SEPARATOR, Block, Key, Rows, gathered
from stepscope.ingest.recording import Process, Recording

_NODE = re.compile(r"\w+Backward\d*, ")
_BARE = re.compile(r"[a-z_]\w*(?:,|$)")
_PRODUCT = re.compile(r"aten::b?mm\b")
# Later versions of torch give no number to the operators in a node, so PyProf's lines lack them.
_INSIDE_NODES = {
    re.compile(r"(?:Mm|Addmm|Bmm|Baddbmm)Backward"): "mm",
    re.compile(r"(?:Cudnn)?Convolution(?:Transpose)?Backward"): "convolution_backward",
}
_MARGIN_NS = 1 << 10  # Launches are this far apart, so that their ranges can open and close between them.
_NO_GRID_OR_BLOCK = (0, 0, 0, 0, 0, 0)
_DEEPEST = _MARGIN_NS // 2 - 2


class _Launch(NamedTuple):
    kernel: KernelLine
    time: int
    ranges: list[str]  # The outermost is first.


def with_work(kernels: list[KernelLine]) -> list[KernelLine]:
    with scratch_database(_recording(kernels)) as (database, _):
        for kernel, costed in zip(kernels, kernels_in(database), strict=True):
            kernel.work = costed.work
    return kernels


def _recording(kernels: list[KernelLine]) -> Recording:
    recording = Recording(Process("", tool="nvprof"))
    threads: dict[object, list[_Launch]] = defaultdict(list)
    for place, kernel in enumerate(kernels, 1):
        threads[kernel.tid].append(_Launch(kernel, place * _MARGIN_NS, _ranges_of(kernel)[:_DEEPEST]))
    calls: list[Key] = []
    work: list[Key] = []
    ranges: list[Key] = []
    names = list(dict.fromkeys(kernel.name for kernel in kernels))
    code = dict(zip(names, count()))
    for tid, launches in enumerate(threads.values()):
        ranges += [(start, end, tid, text.encode(errors="replace")) for start, end, text in _nested(launches)]
        for kernel, time, _ in launches:
            calls.append((time, time + 1, time, 0, tid, 0))
            work.append((time, time + kernel.duration_ns, time, 0, 0, code[kernel.name], *_NO_GRID_OR_BLOCK))
    activity.add_calls(recording, _rows(calls), lambda _: "cudaLaunchKernel")
    activity.add_kernels(recording, _rows(work), lambda at: names[at].encode(errors="replace").decode())
    texts = SEPARATOR.join(each[-1] for each in ranges)
    blocks = [_block([each[:-1] for each in ranges], 2)._replace(texts=texts)] if ranges else []
    add_ranges(recording, ranges_of(blocks), lambda tid: RangeOrigin(AnnotationKind.RANGE, 0, tid, None))
    return recording


def _rows(rows: list[Key]) -> Rows:
    return gathered([_block(rows, 3)], 3)


def _block(rows: list[Key], numbers: int) -> Block:
    columns = list(np.array(rows, np.int64).T.copy())
    return Block(columns[:numbers], columns[numbers:])


def _ranges_of(kernel: KernelLine) -> list[str]:
    """Order a kernel's markers from the outside in. PyProf sorted torch's as text; inner ones have higher numbers."""
    nodes = [text for text in kernel.sequence_markers if _NODE.match(text)]
    operators = sorted((text for text in kernel.sequence_markers if text not in nodes), key=_sequence_order)
    if nodes and not operators and multiplies_matrices(kernel.name):
        operators = [name for node, name in _INSIDE_NODES.items() if node.match(nodes[-1])]
    return [*nodes, *kernel.call_markers, *(f"aten::{text}" if _BARE.match(text) else text for text in operators)]


def _sequence_order(marker: str) -> tuple[int, str]:
    number = marker.rpartition("=")[2]
    return len(number), number


def _nested(launches: list[_Launch]) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and text of each range on one thread."""
    calls = [launches]
    for depth in range(_DEEPEST):
        calls = [call for outer in calls for call in _calls_in(outer, depth)]
        margin = _DEEPEST - depth + 1
        yield from ((call[0].time - margin, call[-1].time + margin, call[0].ranges[depth]) for call in calls)


def _calls_in(outer: list[_Launch], depth: int) -> Iterator[list[_Launch]]:
    """Split the launches of one call into the calls that they belong to at the next depth."""
    for (text, _), alike in groupby(outer, lambda each: (each.ranges[depth : depth + 1], each.kernel.frames)):
        if not text:
            continue
        run = list(alike)
        if "conv" in text[0].partition("'args'")[0].lower():  # A convolution may launch a kernel for each group.
            yield from (list(call) for _, call in groupby(run, lambda each: each.kernel.sequences))
        elif _PRODUCT.match(text[0]) and run[0].kernel.direction == "bprop":
            yield from _by_product(run)
        else:
            yield from _by_repetition(run)


def _by_product(run: list[_Launch]) -> Iterator[list[_Launch]]:
    """A node computes each gradient with a product of its own."""
    starts = [at for at, each in enumerate(run) if multiplies_matrices(each.kernel.name)][1:]
    return (run[first:stop] for first, stop in zip([0, *starts], [*starts, len(run)], strict=True))


def _by_repetition(run: list[_Launch]) -> Iterator[list[_Launch]]:
    """Calls with equal arguments launch equal kernels, so the shortest pattern that repeats is one call."""
    seen = [(each.kernel.name, each.kernel.grid, each.kernel.block, each.kernel.call_markers) for each in run]
    size = next(size for size in count(1) if len(run) % size == 0 and seen[size:] == seen[:-size])
    return (run[first : first + size] for first in range(0, len(run), size))
