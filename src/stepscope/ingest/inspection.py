"""What a run's inspection saw. The fields are those of its file, which `formats/run/records.py` describes."""

from dataclasses import dataclass
from typing import NamedTuple

from stepscope.contract.layout import PaddedBatch


class InspectedOperator(NamedTuple):
    start: int
    end: int
    name: str
    arguments: int
    sequence: int
    inputs: list[tuple[int, int, tuple[int, ...], int]]  # address, tensor, shape, and the bytes of an element
    hidden: list[int]


class InspectedNode(NamedTuple):
    time: int
    sequence: int
    addresses: list[int]
    recomputes: tuple[int, int] | None


class BlockChange(NamedTuple):
    time: int
    address: int
    bytes: int
    device: int
    total: int


class ValueSample(NamedTuple):
    time: int
    address: int
    stretch: tuple[int, int]
    digest: int
    is_varied: bool
    ignored: float
    denormal: float
    is_input: bool


class InspectedReturn(NamedTuple):
    start: int
    end: int
    callee: str
    site: tuple[str, int | None, str]
    digest: int


@dataclass(kw_only=True)
class Inspection:
    window: int
    operators: list[InspectedOperator]
    nodes: list[InspectedNode]
    allocations: list[BlockChange]
    samples: list[ValueSample]
    returns: list[InspectedReturn]
    padding: list[PaddedBatch]
    step_ends: list[int]
    unseen_reads: list[tuple[int, list[int] | None]]
    sees_every_read: bool
    inputs_overlap: bool
    on_gpu: bool
    free_bytes: int | None
