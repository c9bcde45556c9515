"""Knows, as the job runs, how long a step usually takes and when the current one began."""

from collections import deque
from typing import NamedTuple

from stepscope.contract import criteria

_STEPS_BETWEEN_UPDATES = 8
# Readers judge with hindsight, by other neighbours. A stall of theirs should not just miss being saved.
_MARGIN = 0.8
_LATE = 1.25
_LEAST_LATENESS_NS = 10_000_000


class Lengths(NamedTuple):
    usual: int
    late: int  # from then on, the step's stack is sampled closely
    stalled: int


class StepTimer:
    def __init__(self, rule: criteria.StallRule) -> None:
        self.lengths: Lengths | None = None
        self._rule = rule
        self._recent: deque[int] = deque(maxlen=criteria.NEIGHBOURS)
        self._steps = 0

    def add(self, length: int) -> None:
        self._recent.append(length)
        self._steps += 1
        is_due = self._steps < criteria.NEIGHBOURS or self._steps % _STEPS_BETWEEN_UPDATES == 0
        if is_due and self._steps >= criteria.FEWEST_NEIGHBOURS:
            ordered = sorted(self._recent)
            lower, usual, upper = (ordered[(len(ordered) - 1) * quarters // 4] for quarters in (1, 2, 3))
            if len(ordered) < criteria.NEIGHBOURS // 2:  # among so few, two stalls would be the upper quartile
                upper = min(upper, 2 * usual - lower)
            stalled = usual + _MARGIN * (self._rule.longest_ordinary(lower, usual, upper) - usual)
            late = min(max(_LATE * upper, usual + _LEAST_LATENESS_NS), (usual + stalled) / 2)
            self.lengths = Lengths(usual, round(late), round(stalled))
