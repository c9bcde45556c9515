"""Joins updates into cycles where a loop's parts take turns, since no one of them says how fast the loop goes."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from stepscope import alternating
from stepscope.store.layout import Call, Mode

_REGULAR = 2 / 3


class Seen(NamedTuple):
    call: int
    key: int
    start: int
    end: int
    mode: int
    batch: int


def acting_in(stretch: list[Seen]) -> list[Seen]:
    """The calls without gradients that come first, of the module that is called for each action."""
    leading = []
    for each in stretch:
        if each.call in (Call.FETCH, Call.BACKWARD) or each.mode & Mode.GRAD:
            break
        if each.call == Call.FORWARD:
            leading.append(each)
    counts = Counter(each.key for each in leading)
    # A critic is called once more, for the state in which the rollout ends.
    often = [key for key, count in counts.items() if count > max(counts.values()) / 2]
    return [each for each in leading if each.key == min(often, key=counts.__getitem__)] if often else []


def rollouts(stretches: list[list[Seen]]) -> list[int]:
    """Each stretch ends with an update. Gives those that begin by acting, if the loop acts and learns by turns."""
    acting = [acting_in(stretch) for stretch in stretches]
    firsts = [at for at, calls in enumerate(acting) if len(calls) >= alternating.FEWEST_ACTIONS]
    if len(firsts) < 2 or firsts[0]:  # evaluation comes after training, and acting before it
        return []
    calls, start, end = acting[firsts[1]], acting[firsts[0]][-1].end, acting[firsts[1]][-1].end
    learnt = [each.batch for each in stretches[0] if each.call in (Call.FETCH, Call.FORWARD) and each.start > start]
    share = (end - calls[0].start) / max(end - start, 1)
    is_acting = alternating.is_acting(calls[-1].batch, max(learnt, default=-1), calls[-1].mode == Mode.TRAINING, share)
    return firsts if is_acting else []


def turns(stretches: list[list[Seen]]) -> list[int]:
    """Gives the stretches that begin a cycle, if one optimizer steps only after so many steps of another."""
    uses: dict[int, list[int]] = {}
    for at, stretch in enumerate(stretches):
        for key in {each.key for each in stretch if each.call == Call.OPTIMIZER}:
            uses.setdefault(key, []).append(at)
    rarest = min(uses.values(), key=len, default=[])
    strides = Counter(later - earlier for earlier, later in pairwise(rarest)).most_common(1)
    if not (strides and 1 < strides[0][0] <= alternating.MOST_TURNS and strides[0][1] >= _REGULAR * (len(rarest) - 1)):
        return []
    is_throughout = len(rarest) * strides[0][0] >= _REGULAR * len(stretches)
    return [0, *(at + 1 for at in rarest if at + 1 < len(stretches))] if is_throughout else []
