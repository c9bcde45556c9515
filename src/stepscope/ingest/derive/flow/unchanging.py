"""Finds the calls that gave the same result in both inspected steps.

The data flow says which could have: those with the same arguments, whose inputs come from such calls or from memory
that nothing wrote. It cannot see Python's numbers, or writes by NumPy and by other kernels. So samples of the values
must also agree, at the call itself or at a later one that it feeds.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stepscope.ingest.derive.flow.graph import Block, Call, FlowGraph, Read
from stepscope.ingest.inspection import InspectedReturn, ValueSample

_RANDOM = re.compile(r"rand|normal_?$|bernoulli|uniform|multinomial|dropout|exponential|poisson|rrelu|_sample_|gamma$")
_MAKES_A_PATTERN = re.compile(r"aten::(arange|ones|zeros|full|eye|linspace|logspace|\w+_window|tri[lu]_indices)")


class Likeness:
    """Compares each call of the first step with its twin in the second."""

    def __init__(self, graph: FlowGraph) -> None:
        self._graph = graph
        later = {(call.place, call.turn): call for call in graph.calls if call.step == 1}
        self._twins = {call: later.get((call.place, call.turn)) for call in graph.calls if call.step == 0}
        self._alike: set[Call] = set()  # nothing speaks against these
        self._viewed: dict[Block, bool] = {}  # whether all its views so far were taken alike
        inputs = [set[int](), set[int](), set[int]()]
        for sample in graph.inspection.samples:
            inputs[min(graph.step_at(sample.time), 2)].update([sample.digest] if sample.is_input else ())
        self.has_one_batch = bool(inputs[0]) and inputs[0] == inputs[1]
        for call, twin in self._twins.items():
            if twin and self._may_be_alike(call, twin):
                self._alike.add(call)
            if call.is_view and call.reads:
                block = call.reads[0].block
                self._viewed[block] = self._viewed.get(block, True) and call in self._alike
        self.returns = list(self._compare_returns())
        self.unchanging = self._confirmed()

    def _compare_returns(self) -> Iterator[tuple[list[InspectedReturn], bool]]:
        """Yield each line's calls of a function in the first step, and whether the second step's returned the same."""
        by_step: list[dict[object, list[InspectedReturn]]] = [defaultdict(list) for _ in range(3)]
        for each in self._graph.inspection.returns:
            by_step[min(self._graph.step_at(each.start), 2)][each.callee, each.site].append(each)
        changing = [call.start for call in self._twins if call not in self._alike]
        for key, calls in by_step[0].items():
            digests = {each.digest for each in calls}
            is_equal = 0 not in digests and digests == {each.digest for each in by_step[1][key]}
            # A call that runs other operators too can return the same and still be needed.
            does_more = any(bisect_left(changing, each.start) < bisect_left(changing, each.end) for each in calls)
            yield calls, is_equal and not does_more

    def _may_be_alike(self, call: Call, twin: Call) -> bool:
        if call.arguments != twin.arguments or len(call.reads) != len(twin.reads):
            return False
        # Lists of sizes are not among the arguments.
        if [block.bytes for block in call.results] != [block.bytes for block in twin.results]:
            return False
        if not call.is_view and (_RANDOM.search(call.name) or not call.results):
            return False
        # A benchmark that repeats one batch stands for a program whose batches differ.
        if _agree(call.samples, twin.samples) is False or (self.has_one_batch and call.is_layer):
            return False
        return call.brings_values_in or all(map(self._is_same_input, call.reads, twin.reads))

    def _is_same_input(self, first: Read, second: Read) -> bool:
        if first.shape != second.shape or not self._viewed.get(first.block, True):
            return False
        if not first.block.address:  # Only samples of later results can tell.
            return not second.block.address
        if first.writer or second.writer:
            return first.writer in self._alike and self._twins[first.writer] is second.writer
        if first.block.bytes is not None:  # torch makes a tensor for a Python number just before the call
            return second.block.bytes is not None and not first.shape
        block = first.block
        is_same_view = first.tensor == second.tensor or block in self._viewed
        has_same_values = _agree(block.samples.get(0, []), block.samples.get(1, [])) is not False
        return block is second.block and is_same_view and has_same_values and not block.is_changed

    def _confirmed(self) -> set[Call]:
        alike = [call for call in self._twins if call in self._alike and not call.is_view]
        starts, spans = (
            [call.start for call in alike],
            [each for calls, is_same in self.returns if is_same for each in calls],
        )
        confirmed = {
            call for each in spans for call in alike[bisect_left(starts, each.start) : bisect_left(starts, each.end)]
        }
        for call in reversed(alike):
            twin = self._twins[call]
            if call in confirmed or (twin and _agree(call.samples, twin.samples)):
                confirmed.update([call, *call.sources])
        for call in alike:
            has_known_inputs = all(read.writer in confirmed for read in call.reads) and not call.brings_values_in
            if has_known_inputs and (call.reads or _MAKES_A_PATTERN.fullmatch(call.name)):
                confirmed.add(call)
        return confirmed


def _agree(first: Sequence[ValueSample], second: Sequence[ValueSample]) -> bool | None:
    """Compare samples of the same stretches. Return None if there are none, or only such as could agree by chance."""
    later = {each.stretch: each.digest for each in second}
    shared = [each for each in first if each.stretch in later]
    if any(each.digest != later[each.stretch] for each in shared):
        return False
    return any(each.is_varied for each in shared) or None
