"""Defines a device's peak rates, and the description of hardware by which they are looked up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from stepscope.contract.warnings import WarningRow

# `fp32` is the rate of the ordinary cores, and `tf32` that of Tensor Cores on float32 data.
Precision = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


@dataclass(frozen=True)
class Peak:
    """Dense FLOPs a second by precision, and bytes a second. What is not known is left out."""

    name: str
    source: Literal["published", "measured", "given"]
    flops: Mapping[str, float]
    bandwidth: float | None


@dataclass
class Peaks:
    """A source's peaks by process and device number, which is None for the host. `warnings` explain any that lack."""

    of: dict[tuple[int, int | None], Peak] = field(default_factory=dict)
    warnings: list[WarningRow] = field(default_factory=list)


class Hardware(NamedTuple):
    """A processor with the threads that torch uses, or a GPU as its driver describes it. Unknown is None."""

    kind: Literal["cpu", "gpu"]
    name: str | None = None
    threads: int | None = None
    memory_bytes: int | None = None
    multiprocessors: int | None = None

    @property
    def title(self) -> str:
        threads = f", {self.threads} thread{'s' if self.threads > 1 else ''}" if self.threads else ""
        return (self.name or f"an unnamed {self.kind.upper()}") + threads


class NoPeak(Exception):
    """No peak is known, and the text says why. `choices` are the values of `--peak` that are likely to suit."""

    def __init__(self, reason: str, *choices: str) -> None:
        super().__init__(reason)
        self.choices = choices
