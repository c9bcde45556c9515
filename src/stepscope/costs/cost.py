"""What a formula returns."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Cost(NamedTuple):
    """The fields of the public `Cost` in user.py, and what only built-in formulas know."""

    flops: float | None
    bytes: float | None = None
    dtype: str | None = None
    sizes: Mapping[str, int] | None = None  # the problem in its usual letters, such as M, N and K
    aligned: bool | None = None  # whether those sizes suit Tensor Cores
    recomputed: int = 0  # the FLOPs that only redo forward work
    assumed: bool = False  # it rests on something that was not recorded


class Family(StrEnum):
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    RECURRENT = "recurrent"
    USER_MATRIX = "user_matrix"
    USER = "user"
    NORMALISATION = "normalisation"
    POOLING = "pooling"
    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    LOSS = "loss"
    EMBEDDING = "embedding"
    OPTIMIZER = "optimizer"
    FUSED = "fused"
    COLLECTIVE = "collective"
    COPY = "copy"
    TRANSFER = "transfer"  # a copy that turned out to cross between devices
    FREE = "free"

    @property
    def is_matrix_work(self) -> bool:
        return self in MATRIX_FAMILIES

    @property
    def weight(self) -> int:
        """An operator can hand its work over only to one of at least its own weight. Lighter ones are its helpers."""
        return 3 if self.is_matrix_work else {Family.FREE: 0, Family.COPY: 1}.get(self, 2)


MATRIX_FAMILIES = (Family.MATMUL, Family.CONVOLUTION, Family.ATTENTION, Family.RECURRENT, Family.USER_MATRIX)
