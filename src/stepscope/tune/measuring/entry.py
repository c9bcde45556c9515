"""A version of the program that is being measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stepscope.contract.trials import Evidence
from stepscope.tune.measuring.checking import Verdict
from stepscope.tune.measuring.process import TrialFailure, Version
from stepscope.tune.measuring.schedule import Reshaping
from stepscope.tune.measuring.speed import Round


@dataclass(eq=False)
class Entry:
    """A version, and all that its runs have shown."""

    label: str
    version: Version
    may_compile: bool = False
    may_end_early: bool = True
    reshapings: Sequence[Reshaping] = ()
    needs_the_machine: bool = False  # It cannot be measured by taking turns.
    rounds: list[Round] = field(default_factory=list)
    busy_rounds: int = 0
    compiles_in_laps: bool = False
    speedup_once_compiled: float | None = None  # It is known only where the baseline compiled in some of its laps.
    one_off_ns: float | None = None
    evidence: Evidence | None = None
    is_whole: bool = False  # The evidence is of all the steps.
    verdict: Verdict | None = None  # The worst of its runs'.
    is_checked_with_equal_draws: bool = False
    failure: TrialFailure | None = None
