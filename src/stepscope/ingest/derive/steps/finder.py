"""Finds steps from the calls that the watch saw, or that a trace shows.

No one signal serves every loop. In order of trust they are `stepscope.step()`, an optimizer's step, a backward pass,
a batch from a DataLoader, and a call of the first module that repeats. This runs after the job because the right
answer often depends on what came later: a second optimizer, or a backward that never came.

A stretch is the calls up to and including one update. Where a loop's parts take turns, several stretches are joined
into a cycle, since no one of them says how fast the loop goes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from stepscope.contract.criteria import LEAST_SHARE_OF_ACTING, MOST_TURNS, may_be_an_action
from stepscope.contract.layout import Call, Marker, Mode
from stepscope.contract.warnings import STEPS_ARE_CYCLES
from stepscope.ingest.derive.timeline import StepIntervals
from stepscope.ingest.recording import Calls, Recording
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals, covered, union

_REGULAR = 2 / 3  # Optimizers must take turns in one rhythm for this share of the run.
# Members of enums are slow to look up and to combine, and these are needed for every call.
_FETCH, _LOADER, _FORWARD, _BACKWARD, _OPTIMIZER, _ZERO_GRAD, _STEP, _PAUSE = map(int, Call)
_GRAD, _TRAINING = map(int, Mode)
_INPUT = (_FETCH, _LOADER)
_LEARNING = _GRAD | _TRAINING


class _Call(NamedTuple):
    """One row of `Calls`."""

    call: int
    key: int
    start: int
    end: int
    mode: int
    batch: int


class _Step(NamedTuple):
    start: int
    end: int
    samples: int
    cut_short: bool = False
    updates: int = 0  # if it is a cycle
    continues: bool = False  # it belongs to the same cycle as the step before


def find_steps(recording: Recording, calls: Calls, torch_ready_ns: int = 0) -> StepIntervals:
    # An optimizer counts at its end, so that it follows the closure it ran.
    calls = calls.take(np.argsort(np.where(calls.call == _OPTIMIZER, calls.end, calls.start), kind="stable"))
    pauses = union(calls.take(calls.call == _PAUSE))
    calls = calls.take((calls.call != _PAUSE) & ~_marks_to_pass_over(calls))
    seen = list(map(_Call, *(getattr(calls, name).tolist() for name in _Call._fields)))
    if _STEP in calls.call:
        steps = _marked_steps(seen, torch_ready_ns)
    elif ends := _optimizer_ends(seen) or _backward_ends(seen):
        steps = _update_steps(_split_after(seen, ends), pauses)
    else:
        steps = _forward_steps(seen)

    start, end, samples, cut_short, updates, _ = np.array(steps, np.int64).reshape(-1, len(_Step._fields)).T
    start[1:] = np.maximum(start[1:], end[:-1])
    if updates.any():
        commonest = np.bincount(updates[updates > 0]).argmax()
        held = f"{commonest:,} updates" if commonest > 1 else "one update"
        message = f"The loop alternates between kinds of work, so a step is one whole round, with {held}."
        recording.warn(STEPS_ARE_CYCLES, 1, message)
    return StepIntervals.numbered(start, np.maximum(start, end), samples=samples, cut_short=cut_short > 0)


def _marks_to_pass_over(calls: Calls) -> Array:
    """A profile inside a run often covers only a few steps, so its marks count only if there is no better signal."""
    of_a_profile: Array = (calls.call == _STEP) & (calls.key != Marker.PROGRAM)
    better = np.isin(calls.call, (_STEP, _BACKWARD, _OPTIMIZER)) & ~of_a_profile
    return of_a_profile if better.any() else np.zeros(len(calls), bool)


def _marked_steps(seen: list[_Call], torch_ready_ns: int) -> list[_Step]:
    *stretches, tail = _split_after(seen, [at for at, each in enumerate(seen) if each.call == _STEP])

    def has_work(calls: list[_Call]) -> bool:
        return any(each.call in (_FORWARD, _BACKWARD, _OPTIMIZER) for each in calls)

    first = stretches[0]
    starts = [_first_start(first) if len(first) > 1 else min(torch_ready_ns, first[0].start)]
    starts += [stretch[-1].end for stretch in stretches]
    steps = [_Step(start, each[-1].end, _samples(each)) for start, each in zip(starts, stretches, strict=False)]
    if not has_work(first) and has_work(tail):  # Then step() stands at the top of the loop.
        return [*steps[1:], _Step(starts[-1], tail[-1].end, _samples(tail))]
    return steps


def _optimizer_ends(seen: list[_Call]) -> list[int]:
    """A step ends before an optimizer steps again, or before one that replaces the others for good."""
    updates = [at for at, each in enumerate(seen) if each.call == _OPTIMIZER]
    last_use = {seen[at].key: at for at in updates}
    ends, in_step, ever = [], set[int](), set[int]()
    for previous, at in pairwise([-1, *updates]):
        key = seen[at].key
        replaces = key not in ever and all(last_use[other] < at for other in in_step)
        if key in in_step or (in_step and replaces and any(e.call == _BACKWARD for e in seen[previous:at])):
            ends.append(previous)
            in_step.clear()
        in_step.add(key)
        ever.add(key)
    return ends + updates[-1:]


def _backward_ends(seen: list[_Call]) -> list[int]:
    ends = [at for at, each in enumerate(seen) if each.call == _BACKWARD]
    # Several losses of one forward make one step, where forwards can be seen at all.
    last_of_their_run = [at for at, following in pairwise([*ends, -1]) if following != at + 1]
    return last_of_their_run if len(last_of_their_run) > 1 else ends


def _update_steps(stretches: list[list[_Call]], pauses: Intervals) -> list[_Step]:
    """Find the steps of a loop that learns. Each stretch but the last ends with an update."""
    acted = _rollouts(stretches, pauses)
    if not acted:
        return _join_cycles(_training_steps(stretches))
    # The samples of a loop that acts and learns by turns are those that it acts on.
    *updates, tail = stretches
    starts = [_first_start(updates[0]), *(stretch[-1].end for stretch in updates)]
    steps = [
        _Step(starts[at], stretch[-1].end, acted.get(at, 0), updates=1, continues=at not in acted)
        for at, stretch in enumerate(updates)
    ]
    return _join_cycles(steps) + _forward_steps(tail)


def _join_cycles(steps: list[_Step]) -> list[_Step]:
    """Join each step that continues a cycle to the one before. A last cycle with too few updates was cut short."""
    cycles: list[_Step] = []
    for step in steps:
        if step.continues:
            before = cycles.pop()
            sizes = before.samples, step.samples
            samples = sum(sizes) if min(sizes) >= 0 and any(sizes) else -1
            step = _Step(before.start, step.end, samples, updates=max(before.updates, 1) + 1)
        cycles.append(step)
    if len(cycles) > 1 and cycles[-1].updates < min(each.updates for each in cycles[-3:-1]):
        cycles[-1] = cycles[-1]._replace(cut_short=True)
    return cycles


def _rollouts(stretches: list[list[_Call]], pauses: Intervals) -> dict[int, int]:
    """If the loop acts and learns by turns, map each stretch that begins a cycle to the samples that it acts on."""
    learnt = [each for stretch in stretches[:-1] for each in stretch if each.call in (_FETCH, _FORWARD)]
    if not learnt or any(each.call == _FETCH for each in learnt):  # Then its data comes from a loader.
        return {}
    batch = max((each.batch for each in learnt if each.mode & _GRAD), default=-1)
    *acting, after = (_actions_in(stretch, batch) for stretch in stretches)
    acted = {at: sum(each.batch for each in calls) for at, calls in enumerate(acting) if calls}
    if len(acted) < 2:
        return {}
    if 2 * len(acted) > len(acting) and len(after) < max(map(len, acting)):
        # It acts between any two updates. Where it skips the model, as to explore, its samples are unknown.
        is_regular = len(acted) >= len(acting) - 1 and len(set(list(acted.values())[1:])) == 1
        return {at: acted.get(at, -1) if is_regular else -1 for at in range(len(acting))}
    # Acting comes before training, whereas evaluation comes after it.
    if 0 not in acted or len(after) == len(acting[max(acted)]):
        return {}
    start, end = np.array([(acting[at][0].start, acting[at][-1].end) for at in acted]).T
    rollout, cycle = Intervals(start[1:], end[1:]), Intervals(end[:-1], end[1:])
    own, whole = (each.end - each.start - covered(pauses, each) for each in (rollout, cycle))
    return acted if np.median(own / whole.clip(min=1)) >= LEAST_SHARE_OF_ACTING else {}


def _actions_in(stretch: list[_Call], learning_batch: int) -> list[_Call]:
    """Return the calls that choose actions: those of the acting module that come before learning."""
    leading = takewhile(lambda each: each.call != _BACKWARD and not each.mode & _GRAD, stretch)
    calls = [each for each in leading if each.call == _FORWARD and may_be_an_action(each.batch, learning_batch)]
    counts = Counter(each.key for each in calls)
    # A critic is called once more, for the state in which the rollout ends.
    often = [key for key, count in counts.items() if count > max(counts.values()) / 2]
    actor = min(often, key=counts.__getitem__, default=None)
    return [each for each in calls if each.key == actor]


def _optimizer_turns(stretches: list[list[_Call]]) -> list[int]:
    """If one optimizer steps only after so many steps of another, return the stretches that begin a cycle."""
    uses: dict[int, list[int]] = {}
    for at, stretch in enumerate(stretches):
        for key in {each.key for each in stretch if each.call == _OPTIMIZER}:
            uses.setdefault(key, []).append(at)
    rarest = min(uses.values(), key=len, default=[])
    strides = Counter(later - earlier for earlier, later in pairwise(rarest)).most_common(1)
    if not (strides and 1 < strides[0][0] <= MOST_TURNS and strides[0][1] >= _REGULAR * (len(rarest) - 1)):
        return []
    is_throughout = len(rarest) * strides[0][0] >= _REGULAR * len(stretches)
    return [0, *(at + 1 for at in rarest if at + 1 < len(stretches))] if is_throughout else []


def _training_steps(stretches: list[list[_Call]]) -> list[_Step]:
    """Make a step of each update, and steps of the evaluation that may come before it."""
    _mark_other_loaders(stretches)
    evaluates = _evaluation_test(stretches[:-1])
    steps: list[_Step] = []
    firsts = set(_optimizer_turns(stretches[:-1]))
    for at, stretch in enumerate(stretches):
        first, stop = _evaluation_within(stretch, evaluates)
        if evaluation := _forward_steps(stretch[first:stop]):
            if steps and not any(each.call == _BACKWARD for each in stretch[:first]):
                evaluation[0] = evaluation[0]._replace(start=steps[-1].end)
            if stop < len(stretch) and stretch[stop].call in _INPUT and stretch[first].call in _INPUT:
                # Metrics are computed after the last batch, and are no part of the training step that follows.
                evaluation[-1] = evaluation[-1]._replace(end=stretch[stop].start, cut_short=False)
            steps += evaluation
        if stretch is not stretches[-1]:
            start = steps[-1].end if steps else _first_start(stretch[stop:])
            continues = bool(firsts) and at not in firsts and not evaluation
            steps.append(_Step(start, stretch[-1].end, _samples(stretch[stop:]), continues=continues))
    return steps


def _mark_other_loaders(stretches: list[list[_Call]]) -> None:
    """A forward on a batch from a loader that training never uses is evaluation, whatever mode it ran in."""
    steps_with: Counter[int] = Counter()
    trained_on: set[int | None] = {None}
    for stretch in stretches[:-1]:
        steps_with.update({each.key for each in stretch if each.call == _FETCH})
        trained_on.update(loader for loader, each in _with_loader(stretch) if each.call == _BACKWARD)
    trained_on.update(loader for loader, steps in steps_with.items() if steps > (len(stretches) - 1) / 2)
    for stretch in stretches:
        for at, (loader, each) in enumerate(_with_loader(stretch)):
            if each.call == _FORWARD and loader not in trained_on:
                stretch[at] = each._replace(mode=0)


def _with_loader(stretch: list[_Call]) -> Iterator[tuple[int | None, _Call]]:
    """Yield each call with the loader whose batch is in hand."""
    loader = None
    for each in stretch:
        if each.call in _INPUT:
            loader = each.key if each.call == _FETCH else None
        yield loader, each


def _evaluation_test(stretches: list[list[_Call]]) -> Callable[[_Call], bool]:
    """Return a test that tells evaluation from forward calls of training, such as a teacher's under no_grad."""
    steps_with: Counter[tuple[int, int]] = Counter()
    feeds_backward: set[tuple[int, int]] = set()
    for stretch in stretches:
        steps_with.update({(each.key, each.mode) for each in stretch if each.call == _FORWARD})
        latest_mode: dict[int, int] = {}
        for each in stretch:
            if each.call == _FORWARD and each.mode & _GRAD:
                latest_mode[each.key] = each.mode
            elif each.call == _BACKWARD:
                feeds_backward.update(latest_mode.items())
            elif each.call in _INPUT:
                latest_mode.clear()

    def evaluates(each: _Call) -> bool:
        if each.call != _FORWARD or each.mode == _LEARNING or (each.key, each.mode) in feeds_backward:
            return False
        is_trained_model_in_eval_mode = not each.mode & _TRAINING and (each.key, _LEARNING) in steps_with
        return is_trained_model_in_eval_mode or steps_with[each.key, each.mode] <= len(stretches) / 2

    return evaluates


def _evaluation_within(stretch: list[_Call], evaluates: Callable[[_Call], bool]) -> tuple[int, int]:
    """Return the bounds of a stretch's evaluation, with its loader's calls, or (0, 0) if it has none."""
    found = list(_evaluation_calls(stretch, evaluates))
    if not found:
        return 0, 0
    first, stop = found[0], found[-1] + 1
    while first and stretch[first - 1].call in _INPUT:
        first -= 1
    while stop < len(stretch) and stretch[stop].call == _FORWARD and not stretch[stop].mode & _GRAD:
        stop += 1
    fetched = [each.key for each in stretch[first:stop] if each.call == _FETCH]
    rest = stretch[stop:]
    if rest and rest[0].call == _LOADER and rest[0].key in fetched:
        return first, stop + 1
    trains_on_that_batch = len(fetched) == 1 and rest and all(each.call != _FETCH for each in rest)
    return (0, 0) if trains_on_that_batch else (first, stop)


def _evaluation_calls(stretch: list[_Call], evaluates: Callable[[_Call], bool]) -> Iterator[int]:
    mid_step = False
    for at, each in enumerate(stretch):
        if not evaluates(each):
            mid_step |= each.call == _BACKWARD or (each.call == _FORWARD and bool(each.mode & _GRAD))
        elif not mid_step or stretch[at - 1].call == _FETCH:  # An epoch can end amid accumulation.
            mid_step = False
            yield at


def _forward_steps(calls: list[_Call]) -> list[_Step]:
    """Steps with no backward run from one batch to the next, or else from one call of a module to the next."""
    forwards = [at for at, each in enumerate(calls) if each.call == _FORWARD]
    fetches = [at for at, each in enumerate(calls) if each.call == _FETCH]
    if not forwards:
        firsts = [0, *fetches[1:]] if len(fetches) > 1 else []
    else:
        firsts = [0, *(at + 1 for at in forwards[:-1] if calls[at + 1].call in _INPUT)]
        times_called = Counter(calls[at].key for at in forwards)
        repeating = next((key for key, times in times_called.items() if times > 1), None)
        if len(firsts) == 1 and repeating is not None:
            firsts = [at for at in forwards if calls[at].key == repeating]
            if firsts[0] and calls[firsts[0] - 1].call == _FETCH:
                firsts[0] -= 1
    groups = [calls[first:stop] for first, stop in pairwise([*firsts, len(calls)])]
    if not groups:
        return []
    starts = [_first_start(groups[0]), *(group[0].start for group in groups[1:])]
    *whole, last = map(_Step, starts, [*starts[1:], calls[-1].end], map(_samples, groups))
    # Unless a loader ran out after it, nothing shows how long the last one went on after its forward.
    return [*whole, last._replace(cut_short=calls[-1].call == _FORWARD)]


def _split_after(seen: list[_Call], ends: list[int]) -> list[list[_Call]]:
    """Cut the calls into a stretch up to each end, and a last one with whatever follows."""
    return [seen[after + 1 : last + 1] for after, last in pairwise([-1, *ends, len(seen)])]


def _first_start(calls: list[_Call]) -> int:
    """Return when work begins, leaving out an earlier pass over the data, such as one to find its mean."""
    leading = list(takewhile(lambda each: each.call in _INPUT, calls))
    accumulated = max(sum(each.call == _BACKWARD for each in calls), 1)  # Their batches may be fetched at once.
    fetches: dict[int, list[int]] = {}
    for at, each in enumerate(leading):
        if each.call == _FETCH:
            fetches[each.key] = fetches.get(each.key, []) if at and leading[at - 1].call == _FETCH else []
            fetches[each.key].append(at)
    position = min((own[-accumulated:][0] for own in fetches.values()), default=0)
    if position and calls[position - 1].call == _LOADER:  # That call started the loader's workers.
        position -= 1
    return min(each.start for each in calls[position:])


def _samples(calls: list[_Call]) -> int:
    """Count the first loader's batches, or else what the first module was given for each backward, or return -1."""
    fetches = [each for each in calls if each.call == _FETCH]
    if any(each.batch >= 0 for each in fetches):
        sizes = [each.batch for each in fetches if each.key == fetches[0].key]
    else:
        forwards: list[_Call] = []
        if any(each.mode & _GRAD for each in calls):  # Then a forward without gradients is not the batch.
            calls = [each for each in calls if each.call != _FORWARD or each.mode & _GRAD]
        for at, each in enumerate(takewhile(lambda each: each.call != _OPTIMIZER, calls)):
            if each.call == _FORWARD and (not forwards or calls[at - 1].call == _BACKWARD):
                forwards.append(each)
        sizes = [each.batch for each in forwards if each.key == forwards[0].key]
    return sum(sizes) if sizes and min(sizes) >= 0 else -1
