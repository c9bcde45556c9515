"""Guesses, as the job runs, where steps end, so that a window can cover whole steps.

The steps that are reported are found afterwards, with hindsight. A wrong guess here only misplaces a window, or
leaves a stall without its ring.
"""

from dataclasses import dataclass
from enum import IntEnum

from stepscope.capture.process.weak import WeakObjects
from stepscope.contract import criteria
from stepscope.contract.layout import Call, Mode

_MODULES_REMEMBERED = 64
_FORWARDS_AWAITING_BACKWARD = 64  # more suggest an evaluation without no_grad
_BACKWARDS_AWAITING_AN_OPTIMIZER = 64  # more suggest an unused optimizer, not accumulation


class StepBoundary(IntEnum):
    """What can mark the end of a step, from the least trusted to the most."""

    NONE = 0
    LOADER_ALONE = 1
    MODULE = 2
    LOADER = 3
    TOKEN = 4
    CALL = 5  # in a server
    BACKWARD = 6
    OPTIMIZER = 7
    CYCLE = 8
    MARKED = 9


# A source of steps is a boundary and a tie-breaker. A greater one is more trusted, and takes over from a lesser one.
StepSource = tuple[StepBoundary, int]

# A member of an enum is slow to look up, and these are needed in every step.
_FETCH, _FORWARD, _BACKWARD = Call.FETCH, Call.FORWARD, Call.BACKWARD
_GRAD, _BY_OPTIMIZER = int(Mode.GRAD), (StepBoundary.OPTIMIZER, 0)


@dataclass(slots=True)
class Progress:
    """How far the job's loop has come. The watch keeps it, and all that acts on steps reads it."""

    source: StepSource = (StepBoundary.NONE, 0)
    steps: int = 0  # ended by this source, so 1 means that it has just taken over
    ends: tuple[int, int, int] = (0, 0, 0)  # when the last three steps ended
    is_on_a_gpu: bool = False
    growing_bytes: float = 0  # how much memory has been growing with each step
    gives_pages_back: bool = False  # any window may end that, so the steps before the first must be timed

    def count(self, source: StepSource, end: int) -> bool:
        """Count a step's end, and say whether it was one. An end from a less trusted source is only part of a step."""
        if source != self.source:
            if source < self.source:
                return False
            self.source, self.steps = source, 0
        self.steps += 1
        self.ends = (self.ends[1], self.ends[2], end)
        return True


class StepDetector:
    """Looks at each outermost call, and returns the source of the step that the call ends, if it ends one."""

    def __init__(self) -> None:
        self.optimizers = WeakObjects()
        self.trains = self.is_settled = False  # once it is settled, only `after` ends steps
        self._has_stepped, self._backwards = False, 0
        self._patience = _FORWARDS_AWAITING_BACKWARD
        self._previous: Call | None = None
        self._modules: dict[int, int] = {}
        self._stepped: list[int] = []
        self._closing_optimizer: int | None = None
        self._updates = self._updates_at_rollout = 0
        self._turns: dict[int, tuple[int, int]] = {}  # by optimizer: its last update, and how far apart those are
        self._may_act, self._acts = True, False  # an agent may act between an update and the next learning
        self._acting: tuple[int, int] | None = None  # since when, and on what batch
        self._last_rollout_end = 0

    def before(self, call: Call, key: int, mode: int, batch: int, moment: int) -> StepSource | None:
        """Look at a call as it begins. Until the program trains, only the next step's start shows a step's end."""
        if self._ends_a_rollout(call, mode, batch, moment):
            return StepBoundary.CYCLE, 0
        if self.trains:
            return None
        previous, self._previous = self._previous, call
        if call is _FORWARD and mode & _GRAD and self.optimizers and self._patience:
            self._previous, self._patience = None, self._patience - 1  # backward is probably coming
        elif call is _FORWARD and key in self._modules:
            return StepBoundary.MODULE, -self._modules[key]
        elif call is _FORWARD and len(self._modules) < _MODULES_REMEMBERED:
            self._modules[key] = len(self._modules)
        elif call is _FETCH and previous is _FORWARD:
            return StepBoundary.LOADER, 0
        elif call is _FETCH and previous is _FETCH and not self.optimizers:
            return StepBoundary.LOADER_ALONE, 0
        return None

    def after(self, call: Call, key: int) -> StepSource | None:
        """Look at a backward or an optimizer's step as it ends."""
        self.trains, self.is_settled = True, not self._last_rollout_end
        if call is _BACKWARD:
            self._backwards += 1
            is_unused = not self._has_stepped and self._backwards > _BACKWARDS_AWAITING_AN_OPTIMIZER
            return None if self.optimizers and not is_unused else (StepBoundary.BACKWARD, 0)
        self._has_stepped = self._may_act = True
        self._updates += 1
        if len(self.optimizers) > 1 and self._has_waited_its_turn(key):
            return StepBoundary.CYCLE, 0
        if key in self._stepped:
            self._closing_optimizer = self._stepped[-1]
            self._stepped = []
        if key != self._closing_optimizer and len(self._stepped) + 1 < len(self.optimizers):
            self._stepped.append(key)
            return None
        self._stepped = []
        return _BY_OPTIMIZER

    def _ends_a_rollout(self, call: Call, mode: int, batch: int, moment: int) -> bool:
        """Say whether an agent turns from acting to learning, except the first time, which may be an evaluation."""
        if not self._may_act or call not in (_FETCH, _FORWARD):
            return False
        if call is _FORWARD and not mode & _GRAD:
            self._acting = self._acting or (moment, batch)
            return False
        acting, before, self._acting, self._may_act = self._acting, self._last_rollout_end, None, False
        if not (acting and criteria.may_be_an_action(acting[1], batch)):
            return False
        has_several = self._updates > self._updates_at_rollout + 1  # with one update, that already ends the step
        self._last_rollout_end, self._updates_at_rollout = moment, self._updates
        self._acts |= has_several and moment - acting[0] >= criteria.LEAST_SHARE_OF_ACTING * (moment - before)
        return self._acts

    def _has_waited_its_turn(self, optimizer: int) -> bool:
        """Say whether an optimizer has waited as many updates as last time, and more than there are optimizers."""
        last, stride = self._turns.get(optimizer, (self._updates, 0))
        self._turns[optimizer] = self._updates, (waited := self._updates - last)
        return waited == stride and len(self.optimizers) < waited <= criteria.MOST_TURNS + 1
