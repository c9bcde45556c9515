"""Links an inspection's operators through the blocks of memory that they write and read.

torch records no results. An operator's are the blocks that it allocates and leaves alive, or those that it changes.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from stepscope.costs.evaluation import formula_for
from stepscope.costs.model import FUSIBLE_FAMILIES, Family
from stepscope.ingest.derive.nesting import Tree, sort_outermost_first
from stepscope.ingest.inspection import InspectedOperator, Inspection, ValueSample
from stepscope.ingest.recording import Recording, Spans
from stepscope.store.arrays import pick

# If one of these allocates nothing, its result is its input's memory, and it reads none of that.
_VIEW = re.compile(
    r"aten::(view(_as(_real|_complex)?)?|reshape(_as)?|(un)?flatten|(un)?squeeze_?|permute|transpose_?|t_?|numpy_T|mT"
    r"|swap(axes|dims)|movedim|expand(_as)?|broadcast_\w+|select|slice|narrow|diagonal|unfold|as_strided|alias|detach_?"
    r"|(tensor_|unsafe_)?split\w*|chunk|unbind|meshgrid|real|imag|to|type_as|contiguous|\w*dropout|requires_grad_)"
)
_UNFILLED = re.compile(r"aten::(new_)?empty\w*")
_FROM_OUTSIDE = ("aten::lift_fresh", "aten::set_")  # A list's, an array's or another process's values arrive by these.
_UPDATES_ALL = re.compile(r"aten::_(foreach|fused|amp)_\w+_|c10d::\w+")
_LAYER = re.compile(
    r"aten::(linear|addmm|_?conv\w+|embedding\w*|(lstm|gru|rnn_\w+)\w*|\w*attention\w*|_transformer\w+)"
)
# A total or a list that grows depends on its past too, and is still made in one call.
_GATHERS = re.compile(
    r"aten::(add|sub|cat|concat\w*|\w?stack|(max|min)(imum)?|(logical|bitwise)_\w+|__\w+|copy|index\w+)_?"
)
_FEWEST_TURNS = 12
_TURNS_IN_A_PASS = 4  # A line may call one operator this often in a single pass of its loop.
_COMPILED = re.compile(r"Torch-Compiled|CompiledFunction|##")
_ALLOCATES, _SAMPLED, _NODE_RUNS, _READ_UNSEEN, _RUNS = range(5)


@dataclass(eq=False)
class Block:
    address: int
    bytes: int | None = None  # None if it is older than the window, or not torch's.
    writer: Call | None = None  # the last, while the graph is being built
    is_filled: bool = True
    is_freed: bool = False
    is_changed: bool = False  # in place, at any time in the window
    is_read_in_backward: bool = False
    is_read_unseen: bool = False  # by code that is no operator, or perhaps
    blind_spots: int = 0  # how many there had been when it was allocated
    samples: dict[int, list[ValueSample]] = field(default_factory=dict)  # by step, while it has no writer


class Read(NamedTuple):
    block: Block
    writer: Call | None
    tensor: int  # a number that only this view of the block has, or -1 if it is not known
    shape: tuple[int, ...]
    bytes: int


@dataclass(eq=False)
class Call:
    """One call of an operator outside backward."""

    name: str
    start: int
    step: int  # counted from the window's first
    site: int
    module: int
    arguments: int
    turn: int = 0  # how many calls of this operator, line and module came before it in its step
    reads: list[Read] = field(default_factory=list)
    results: list[Block] = field(default_factory=list)
    samples: list[ValueSample] = field(default_factory=list)  # of its results
    is_view: bool = False
    has_run_backward: bool = False

    @property
    def place(self) -> tuple[str, int, int]:
        return self.name, self.site, self.module

    @property
    def brings_values_in(self) -> bool:
        return self.name in _FROM_OUTSIDE or bool(_UNFILLED.fullmatch(self.name))

    @property
    def is_layer(self) -> bool:
        return bool(_LAYER.fullmatch(self.name))

    @property
    def sources(self) -> list[Call]:
        return [read.writer for read in self.reads if read.writer]

    def has_written(self, read: Read) -> bool:
        """Say whether it surely wrote what is read. A change in place may have been to another part of the block."""
        changed = [own.tensor for own in self.reads if own.block is read.block]
        return not changed or read.tensor in changed


class FlowGraph:
    """`calls` are in the order in which they ran."""

    def __init__(self, inspection: Inspection, traced: Recording) -> None:
        """`traced` has the lines and modules of the inspection's window."""
        self.calls: list[Call] = []
        self.inspection = inspection
        self._live: dict[int, Block] = {}
        self._fresh: list[Block] = []  # allocated since the last call ended
        self._blind_spots = 0  # moments at which any block may have been read
        self._turns: Counter[object] = Counter()
        self._numbered: dict[int, Call] = {}  # Calls that make no node carry the next number too, so the last counts.
        operators = sorted(inspection.operators, key=lambda each: each.start)
        starts = [each.start for each in operators]
        places = list(zip(_codes_at(traced.lines, starts), _codes_at(traced.module_calls, starts), strict=True))
        # An operator counts as it ends, when its temporaries are gone. It reads what was alive as it began.
        happenings = [
            *((each.time, _ALLOCATES, at) for at, each in enumerate(inspection.allocations)),
            *((each.time, _SAMPLED, at) for at, each in enumerate(inspection.samples)),
            *((each.time, _NODE_RUNS, at) for at, each in enumerate(inspection.nodes)),
            *((each[0], _READ_UNSEEN, at) for at, each in enumerate(inspection.unseen_reads)),
            *((each.start, _RUNS, at) for at, each in enumerate(operators)),
        ]
        under_way: tuple[Call, int] | None = None
        for time, kind, at in sorted(happenings):
            if under_way and time > under_way[1]:
                self._end(under_way[0])
                under_way = None
            if kind == _ALLOCATES:
                self._allocate(*inspection.allocations[at][1:3])
            elif kind == _SAMPLED and not under_way:
                self._attach(inspection.samples[at])
            elif kind == _NODE_RUNS:
                for block in filter(None, map(self._live.get, inspection.nodes[at].addresses)):
                    block.is_read_in_backward = True
            elif kind == _READ_UNSEEN:
                self._read_unseen(inspection.unseen_reads[at][1])
            elif kind == _RUNS and not under_way:
                under_way = self._begin(operators[at], *places[at]), operators[at].end
        if under_way:
            self._end(under_way[0])
        for number in self._numbered.keys() & {node.sequence for node in inspection.nodes} - {-1}:
            self._numbered[number].has_run_backward = True

    def step_at(self, time: int) -> int:
        return bisect_right(self.inspection.step_ends, time)

    def chained_layers(self) -> dict[Call, bool]:
        """Say for each call of a layer whether the next one at its place depends on its result."""
        ancestors: dict[Call, int] = {}  # one bit for each call of a layer
        last: dict[object, tuple[Call, int]] = {}
        found: dict[Call, bool] = {}
        for call in self.calls:
            ancestors[call] = reduce(or_, (ancestors[each] for each in call.sources), 0)
            if call.is_layer:
                if call.place in last:
                    earlier, bit = last[call.place]
                    found[earlier] = bool(ancestors[call] & bit)
                last[call.place], found[call] = (call, own := 1 << len(found)), False
                ancestors[call] |= own
        return found

    def places_that_feed_themselves(self) -> set[object]:
        """Find the places in a loop whose later calls all depend on the result of the step's first."""
        calls = [call for call in self.calls if call.step == 0]
        bits: dict[object, int] = {}
        ancestors: dict[Call, int] = {}
        independent: set[object] = set()
        for call in calls:
            sources = (read.writer for read in call.reads if read.writer and read.writer.has_written(read))
            ancestors[call] = reduce(or_, (ancestors[each] for each in sources), 0)
            if self._turns[0, call.place] >= _FEWEST_TURNS and not _GATHERS.fullmatch(call.name):
                bit = bits.setdefault(call.place, 1 << len(bits))
                if not call.turn:
                    ancestors[call] |= bit
                elif call.turn >= _TURNS_IN_A_PASS and not ancestors[call] & bit:
                    independent.add(call.place)
        return bits.keys() - independent

    def fusible_calls(self) -> set[Call]:
        """Find the elementwise calls that pass a tensor to another or take one. A call without a formula counts."""

        def may_fuse(call: Call) -> bool:
            formula = formula_for(call.name)
            return not call.is_view and (not formula or formula.family in (*FUSIBLE_FAMILIES, Family.FREE))

        pairs = ((source, call) for call in filter(may_fuse, self.calls) for source in filter(may_fuse, call.sources))
        return {each for pair in pairs if pair[0].step == pair[1].step for each in pair}

    def _block(self, address: int) -> Block:
        return self._live.get(address) or self._live.setdefault(address, Block(address))

    def _allocate(self, address: int, size: int) -> None:
        if size > 0:
            self._live[address] = block = Block(address, size, blind_spots=self._blind_spots)
            self._fresh.append(block)
        elif address in self._live:
            block = self._live.pop(address)
            block.is_freed = True
            block.is_read_unseen |= block.blind_spots < self._blind_spots

    def _attach(self, sample: ValueSample) -> None:
        block = self._block(sample.address)
        (block.writer.samples if block.writer else block.samples.setdefault(self.step_at(sample.time), [])).append(
            sample
        )

    def _read_unseen(self, addresses: list[int] | None = None) -> None:
        """Without addresses, any block that is alive may have been read."""
        self._blind_spots += addresses is None
        for block in filter(None, map(self._live.get, addresses or ())):
            block.is_read_unseen = True

    def _begin(self, operator: InspectedOperator, site: int, module: int) -> Call:
        call = Call(operator.name, operator.start, self.step_at(operator.start), site, module, operator.arguments)
        call.turn = self._turns[call.step, call.place]
        self._numbered[operator.sequence] = call
        self._turns[call.step, call.place] += 1
        for address, tensor, shape, item_bytes in operator.inputs:
            block = self._block(address)
            call.reads.append(Read(block, block.writer, tensor, shape, math.prod(shape) * item_bytes))
        known = {read.block.address for read in call.reads}
        for block in filter(None, (self._live.get(address) for address in operator.hidden if address not in known)):
            call.reads.append(Read(block, block.writer, -1, (), block.bytes or 0))
        # A sparse tensor or a wrapper has no address, and holds blocks that may be any.
        if _COMPILED.match(call.name) or any(not read.block.address and read.bytes for read in call.reads):
            self._read_unseen()
        self._fresh = []
        return call

    def _end(self, call: Call) -> None:
        made = [block for block in self._fresh if not block.is_freed]
        call.is_view = not made and bool(_VIEW.fullmatch(call.name))
        call.results = made if call.is_view else made + _changed_by(call, bool(made))
        if any(not read.block.is_filled and read.block not in call.results for read in call.reads) and not call.is_view:
            # Some kernel outside torch has filled that block, and may have read any other.
            self._read_unseen()
        for block in call.results:
            block.is_changed |= block not in made
            block.writer, block.is_filled = call, not _UNFILLED.fullmatch(call.name)
        self.calls.append(call)


def _changed_by(call: Call, has_made_any: bool) -> list[Block]:
    blocks = [read.block for read in call.reads if read.tensor >= 0]
    if _UPDATES_ALL.fullmatch(call.name):
        return blocks
    if call.name in _FROM_OUTSIDE or re.search(r"[^_]_$|::__i(and|or|xor)__", call.name):
        return blocks[:1]
    # With `out=`, an operator allocates nothing and writes its last input. One of a single input only reads it.
    return blocks[1:][-1:] if not has_made_any and call.name != "aten::equal" else []


def _codes_at(spans: Spans, times: list[int]) -> list[int]:
    sort_outermost_first(spans)
    thread = np.full(len(times), spans.thread[0] if spans else 0)
    codes: list[int] = pick(spans.code, Tree(spans).innermost().at(thread, np.array(times, np.int64))).tolist()
    return codes
