"""Joins updates into cycles where a loop's parts take turns, since no one of them says how fast the loop goes."""

from collections import Counter
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from stepscope.contract.criteria import LEAST_SHARE_OF_ACTING, MOST_TURNS, may_be_an_action
from stepscope.contract.layout import Call, Mode
from stepscope.store.intervals import Intervals, covered

_REGULAR = 2 / 3


class Seen(NamedTuple):
    call: int
    key: int
    start: int
    end: int
    mode: int
    batch: int


def actions_in(stretch: list[Seen], learning_batch: int) -> list[Seen]:
    """The calls that come before learning, of the module that is called for each action."""
    leading = takewhile(lambda each: each.call != Call.BACKWARD and not each.mode & Mode.GRAD, stretch)
    calls = [each for each in leading if each.call == Call.FORWARD and may_be_an_action(each.batch, learning_batch)]
    counts = Counter(each.key for each in calls)
    # A critic is called once more, for the state in which the rollout ends.
    often = [key for key, count in counts.items() if count > max(counts.values()) / 2]
    actor = min(often, key=counts.__getitem__, default=None)
    return [each for each in calls if each.key == actor]


def rollouts(stretches: list[list[Seen]], pauses: Intervals) -> dict[int, int]:
    """If the loop acts and learns by turns: the stretches that begin a cycle, and how many samples each acts on.

    Each stretch but the last ends with an update.
    """
    learnt = [each for stretch in stretches[:-1] for each in stretch if each.call in (Call.FETCH, Call.FORWARD)]
    if not learnt or any(each.call == Call.FETCH for each in learnt):  # then its data comes from a loader
        return {}
    batch = max((each.batch for each in learnt if each.mode & Mode.GRAD), default=-1)
    *acting, after = (actions_in(stretch, batch) for stretch in stretches)
    acted = {at: sum(each.batch for each in calls) for at, calls in enumerate(acting) if calls}
    if len(acted) < 2:
        return {}
    if 2 * len(acted) > len(acting) and len(after) < max(map(len, acting)):
        # It acts between any two updates. Where it skips the model, as to explore, its samples are unknown.
        is_regular = len(acted) >= len(acting) - 1 and len(set(list(acted.values())[1:])) == 1
        return {at: acted.get(at, -1) if is_regular else -1 for at in range(len(acting))}
    if 0 not in acted or len(after) == len(acting[max(acted)]):  # evaluation comes after training, and acting before it
        return {}
    start, end = np.array([(acting[at][0].start, acting[at][-1].end) for at in acted]).T
    rollout, cycle = Intervals(start[1:], end[1:]), Intervals(end[:-1], end[1:])
    own, whole = (each.end - each.start - covered(pauses, each) for each in (rollout, cycle))
    return acted if np.median(own / whole.clip(min=1)) >= LEAST_SHARE_OF_ACTING else {}


def turns(stretches: list[list[Seen]]) -> list[int]:
    """Gives the stretches that begin a cycle, if one optimizer steps only after so many steps of another."""
    uses: dict[int, list[int]] = {}
    for at, stretch in enumerate(stretches):
        for key in {each.key for each in stretch if each.call == Call.OPTIMIZER}:
            uses.setdefault(key, []).append(at)
    rarest = min(uses.values(), key=len, default=[])
    strides = Counter(later - earlier for earlier, later in pairwise(rarest)).most_common(1)
    if not (strides and 1 < strides[0][0] <= MOST_TURNS and strides[0][1] >= _REGULAR * (len(rarest) - 1)):
        return []
    is_throughout = len(rarest) * strides[0][0] >= _REGULAR * len(stretches)
    return [0, *(at + 1 for at in rarest if at + 1 < len(stretches))] if is_throughout else []
