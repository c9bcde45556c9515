"""A device's ceilings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# `fp32` is the rate of the ordinary cores, and `tf32` that of Tensor Cores on float32 data.
PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8")


@dataclass(frozen=True)
class Peak:
    """Dense FLOPs a second by precision, and bytes a second. What is not known is left out."""

    name: str
    source: Literal["published", "measured", "given"]
    flops: Mapping[str, float]
    bandwidth: float | None


@dataclass
class Peaks:
    """By process and device number, which is None for the host. `warnings` say why a device has no entry."""

    of: dict[tuple[int, int | None], Peak] = field(default_factory=dict)
    warnings: list[dict[str, Any]] = field(default_factory=list)
