"""Reads torch's own record of collectives, which it calls its flight recorder, and finds where ranks disagree."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Struct

from stepscope.contract.criteria import is_library_file

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
# Other collectives may take tensors of other sizes on each rank.
_NEEDS_EQUAL_TENSORS = re.compile(r"_?(all_?reduce|broadcast|reduce|(all_gather|reduce_scatter)_base)")


class Collective(Struct, frozen=True):
    """One call of a collective. The fields are the columns of the table `collective_calls`."""

    process_group: str
    sequence: int
    name: str
    inputs: str
    is_point_to_point: bool
    is_pending: bool
    time_ns: int
    earlier: int
    file: str | None = None
    line: int | None = None
    function: str | None = None

    @property
    def signature(self) -> tuple[str, str]:
        return self.name, self.inputs if _NEEDS_EQUAL_TENSORS.fullmatch(self.name) else ""

    def __str__(self) -> str:
        return " of ".join(filter(None, self.signature))


class _Frame(Struct):
    filename: str = ""
    line: Annotated[int, msgspec.Meta(gt=-1 << 31, lt=1 << 31)] = 0
    name: str = ""


class _Entry(Struct):
    profiling_name: str
    process_group: tuple[str, str] = ("0", "")
    collective_seq_id: _Count = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    time_created_ns: _Count = 0
    frames: list[_Frame] = []  # innermost first


class _Group(Struct):
    ranks: str = ""


class Dump(Struct):
    """What we read of a dump, whether torch wrote it as a pickle or as JSON."""

    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}

    @property
    def world_size(self) -> int | None:
        ranks = (int(each) for group in self.pg_config.values() for each in re.findall(r"\b\d{1,6}\b", group.ranks))
        return max(ranks, default=-1) + 1 or None

    def collectives(self) -> list[Collective]:
        found, seen = [], Counter[tuple[str, str]]()
        for entry in self.entries:
            backend, _, name = entry.profiling_name.rpartition(":")
            name = "barrier" if name.endswith("barrier") else name
            inputs = ", ".join(
                f"{kind}{size}" for kind, size in zip(entry.input_dtypes[:4], entry.input_sizes, strict=False)
            )
            # Only NCCL says whether an entry has completed, and retires one that has timed out too.
            is_pending = entry.state != "completed" and (backend == "nccl" or not entry.retired)
            own = next((each for each in entry.frames if not is_library_file(each.filename)), None)
            place = (own.filename, own.line, own.name) if own else (None, None, None)
            facts = entry.is_p2p, is_pending, entry.time_created_ns, seen[name, inputs]
            found.append(Collective(entry.process_group[0], entry.collective_seq_id, name, inputs, *facts, *place))
            seen[name, inputs] += 1
        return found


class Disagreement(NamedTuple):
    """The first collective of a group that its ranks did not all call alike."""

    odd: dict[int, Collective | None]  # by rank; None if it never got that far
    usual: Collective
    is_tied: bool = False  # No call is the most common, so all are in `odd`, and `usual` is any of them.


def first_disagreement(records: Mapping[int, Sequence[Collective]]) -> Disagreement | None:
    """Different calls come before missing ones, since a rank that is stuck in one makes no more."""
    groups: dict[str, dict[int, dict[int, Collective]]] = defaultdict(lambda: defaultdict(dict))
    for rank, calls in records.items():
        for call in calls:
            if not call.is_point_to_point:
                groups[call.process_group][rank].setdefault(call.sequence, call)
    found = list(filter(None, map(_disagreement_in, groups.values())))
    return min(found, key=lambda each: (None in each.odd.values(), each.usual.time_ns), default=None)


def _disagreement_in(group: Mapping[int, Mapping[int, Collective]]) -> Disagreement | None:
    last = {rank: max(calls) for rank, calls in group.items()}
    for sequence in sorted({each for calls in group.values() for each in calls}):
        made = {rank: calls[sequence] for rank, calls in group.items() if sequence in calls}
        votes = Counter(call.signature for call in made.values())
        usual = max(made.values(), key=lambda call: votes[call.signature])
        if list(votes.values()).count(votes[usual.signature]) > 1:
            return Disagreement(dict(made), usual, is_tied=True)
        odd: dict[int, Collective | None] = {
            rank: call for rank, call in made.items() if call.signature != usual.signature
        }
        if odd := odd or {rank: None for rank in group if last[rank] < sequence}:
            return Disagreement(odd, usual)
    return None
