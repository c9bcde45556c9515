"""Reads the changes that `whatif` is asked about, such as `op=aten::mm:2`."""

import math
from dataclasses import dataclass

from stepscope.contract.errors import StepscopeError
from stepscope.store.schema import PHASES

_KINDS = ("phase", "op", "module", "kernel", "line")


@dataclass(frozen=True)
class Selector:
    kind: str
    name: str
    speedup: float | None  # None removes it

    @property
    def factor(self) -> float:
        """On the time of what it names."""
        return 1 / self.speedup if self.speedup else 0

    def __str__(self) -> str:
        return f"{self.kind}={self.name}"


def parse(text: str, has_speedup: bool) -> Selector:
    kind, _, name = text.partition("=")
    if kind not in _KINDS or not name:
        example = "op=aten::mm:2" if has_speedup else "phase=input"
        raise StepscopeError(f"{text!r}: begin with one of {', '.join(f'{each}=' for each in _KINDS)}, as in {example}")
    speedup = None
    if has_speedup:
        name, _, times = name.rpartition(":")
        try:
            speedup = float(times.removesuffix("x"))
        except ValueError:
            speedup = math.nan
        if kind == "line" and ":" not in name:
            raise StepscopeError(f"{text!r}: give the line and then how many times faster, as in line=train.py:20:2")
        if not (name and 1e-6 <= speedup < math.inf):
            raise StepscopeError(f"{text!r}: end with how many times faster, a positive number, as in op=aten::mm:2")
    if kind == "phase" and name not in PHASES:
        raise StepscopeError(f"{text!r}: the phases are {', '.join(PHASES)}")
    return Selector(kind, name, speedup)
