"""Reads the lengths of a server's sequences from its label of a step. No operator's arguments hold them."""

import re
from typing import NamedTuple

_SUMS = r"(\d{1,12})\(sq(\d{1,12})sk(\d{1,15})sqsq(\d{1,18})sqsk(\d{1,18})\)"
_DETAILED_LABEL = re.compile(rf"execute_\d+_context_{_SUMS}_generation_{_SUMS}.*")


class Lengths(NamedTuple):
    """Sums over some sequences. A sequence's keys include those of its new tokens, which are its queries."""

    sequences: int
    queries: int
    keys: int
    queries_squared: int
    queries_by_keys: int

    @property
    def causal_cells(self) -> int:
        """A sequence of q queries sees all its keys, but for a triangle of q (q - 1) / 2."""
        return self.queries_by_keys - (self.queries_squared - self.queries) // 2


class StepLengths(NamedTuple):
    prompts: Lengths
    running: Lengths

    def of_call(self, queries: int) -> Lengths | None:
        """Find the sequences that a call of so many queries serves. A backend may take prompts in a call apart."""
        both = Lengths(*map(sum, zip(*self, strict=True)))
        fitting = {each for each in (both, *self) if each.queries == queries}
        if not self.prompts.sequences and 0 < both.queries < queries:  # The batch is padded to the size of a graph.
            return both
        return fitting.pop() if len(fitting) == 1 else None


def step_lengths(label: str) -> StepLengths | None:
    if not (found := _DETAILED_LABEL.fullmatch(label)):
        return None
    sums = [int(each) for each in found.groups()]
    return StepLengths(Lengths(*sums[:5]), Lengths(*sums[5:]))
