"""Decides whether a changed program computed what the baseline did.

Training amplifies rounding, by an amount that differs from program to program. So a control run shows it: the baseline
with its weights nudged by far more than rounding moves them. A change that strays no further than that is the same.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import chain, product, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stepscope.analyses.tuning import Results
from stepscope.contract.trials import Evidence, OutputSample, Precision, RowSample
from stepscope.store.arrays import Array

_LEAST_NUDGE = 1e-5  # about a hundred roundings in float32
_TIMES_THE_CONTROL = 4
_UPDATES_AHEAD = 3  # Two runs need not start to diverge at the same update.
_EARLY = 20  # Later losses and outputs in a lower precision have drifted too far to be compared one by one.
_FEWEST_ELEMENTS = 8
_COARSE_EPSILON = 1e-4


class _Limits(NamedTuple):
    loss: float
    outputs: float
    weights: float  # relative to how far they have moved


# A comparison shows something only where the control allows less than this.
_TELLING = _Limits(loss=0.05, outputs=0.1, weights=0.5)
_CLOSE = _Limits(loss=0.001, outputs=0.005, weights=0.02)
_CLOSE_IN_LOWER_PRECISION = _Limits(loss=0.02, outputs=0.05, weights=0.5)
_LATE_FACTOR = 5
_UPDATE_SIZE_IN_LOWER_PRECISION = 0.05
_OTHER_CALLS = (
    "It calls its models less often or on other shapes, so not every output could be compared. Check for yourself "
    "what the program prints and saves."
)
_UNSEEN_RESULTS = "The model's outputs agree, but what the program makes of them could not be compared."


class Verdict(NamedTuple):
    results: Results
    differs_in: str | None = None
    difference: float | None = None
    remark: str = ""


class _Deviation(NamedTuple):
    kind: str  # one of the fields of `_Limits`
    size: float
    allowed: float
    is_late: bool = False
    is_total: bool = True  # It is of all the weights together, or not of weights.


def nudge_for(precision: Precision) -> float:
    """Return a nudge that outweighs the rounding of the coarsest arithmetic that the program uses."""
    return max(_LEAST_NUDGE, max(astuple(precision)) / 4)


def worst(*verdicts: Verdict) -> Verdict:
    return max(verdicts, key=lambda each: ("same", "close", "unverified", "different").index(each.results))


def check(baseline: Evidence, control: Evidence, changed: Evidence, is_whole: bool, by_sample: bool = False) -> Verdict:
    """`is_whole` says that the changed run went as far as the others, so that their last weights compare.

    `by_sample` compares outputs row by row, for a change that puts the same samples into batches of other shapes.
    """
    trains, floor = bool(baseline.losses), 2 * nudge_for(baseline.precision)
    if is_whole and len(changed.losses) != len(baseline.losses):
        return Verdict("different", remark="It made another number of updates.")
    if name := _changed_hyperparameter(baseline, control, changed, is_whole):
        return Verdict("different", remark=f"Its optimizer has another {name}.")
    are_alike = _have_like_rows(baseline, changed) if by_sample else _have_like_outputs(baseline, changed)
    if not (trains or are_alike):
        return Verdict("unverified", remark="Its models' calls or shapes differ, so the outputs cannot be compared.")
    moments = ("early", "last") if is_whole else ("early",)
    with np.errstate(all="ignore"):
        deviations = [
            *_of_losses(baseline, control, changed, floor),
            *(_of_rows if by_sample else _of_outputs)(baseline, control, changed, floor),
            *(each for moment in moments for each in _of_weights(baseline, control, changed, moment, floor)),
        ]
        has_like_updates = _have_updates_of_like_size(baseline, control, changed)
    is_coarser = any(
        new > old for old, new in zip(astuple(baseline.precision), astuple(changed.precision), strict=True)
    )
    is_coarse = is_coarser and max(astuple(changed.precision)) > _COARSE_EPSILON
    if beyond := [each for each in deviations if not _is_close(each, is_coarse)]:
        first = max((each for each in beyond if each.kind == beyond[0].kind), key=lambda each: each.size)
        return Verdict("different", first.kind, first.size if np.isfinite(first.size) else None)
    if not has_like_updates:
        return Verdict("different", "weights")
    needed = ["loss", "weights"] if baseline.has_optimizer else ["loss"] if trains else ["outputs"]
    for kind in needed:
        if not any(each.kind == kind and _is_telling(each, floor) for each in deviations):
            return Verdict("unverified", remark=_why_unverified(kind, deviations))
    if name := _changed_variable(baseline, control, changed):
        return Verdict("unverified", remark=f"The model's outputs agree, but the variable {name} has other values.")
    remark = "" if are_alike else _OTHER_CALLS
    if is_coarser or any(each.size > each.allowed for each in deviations):
        return Verdict("close", needed[0], max(each.size for each in deviations if each.kind == needed[0]), remark)
    return Verdict("same", remark=remark)


def check_results(
    baseline: Evidence, control: Evidence, changed: Evidence, names: Sequence[str], of_outputs: Results
) -> Verdict:
    """Compare the variables in which the program's own loop gathers its results, after equally many samples."""
    limit = _CLOSE.outputs if of_outputs == "same" else _CLOSE_IN_LOWER_PRECISION.outputs
    moments, is_telling = baseline.results.keys() & control.results.keys() & changed.results.keys(), False
    for moment, name in product(sorted(moments), names):
        old, own, new = (each.results[moment].get(name) for each in (baseline, control, changed))
        if not (old and own and new and old.count == own.count):
            return Verdict("unverified", remark=f"The model's outputs agree, but {name} could not be compared.")
        values = np.array(old.values)
        sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        allowed = limit * (sizes + (np.median(sizes) if len(sizes) else 0))
        noise = _TIMES_THE_CONTROL * _distances(values, own.values)
        if new.count != old.count or (_distances(values, new.values) > allowed + noise).any():
            return Verdict("unverified", remark=f"The model's outputs agree, but the variable {name} has other values.")
        is_telling |= bool(sizes.any() and noise.sum() <= _TELLING.outputs * sizes.sum())
    return Verdict("same") if is_telling else Verdict("unverified", remark=_UNSEEN_RESULTS)


def _changed_hyperparameter(baseline: Evidence, control: Evidence, changed: Evidence, is_whole: bool) -> str | None:
    """A short trial cannot show what weight decay or a beta does to a long job. Some schedules follow the loss."""
    for key, old in baseline.hyperparameters.items():
        new = changed.hyperparameters.get(key, {}) if is_whole or key.startswith("early") else {}
        for name in sorted(old.keys() & new.keys()):
            is_fixed = control.hyperparameters.get(key, old).get(name) == old[name]
            if is_fixed and not math.isclose(old[name], new[name], rel_tol=1e-4):
                return name
    return None


def _changed_variable(baseline: Evidence, control: Evidence, changed: Evidence) -> str | None:
    """A patch may also have given the name another meaning, so a difference proves nothing."""
    for key, old in baseline.variables.items():
        if key in changed.variables and key in control.variables:
            with np.errstate(all="ignore"):
                own, size = (_relative(old, each.variables[key]) for each in (control, changed))
            if size > _TIMES_THE_CONTROL * own + _TELLING.outputs:
                return key.split()[1]
    return None


def _is_close(deviation: _Deviation, is_coarse: bool) -> bool:
    if is_coarse and (not deviation.is_total or (deviation.is_late and deviation.kind == "weights")):
        return bool(np.isfinite(deviation.size)) or not deviation.is_total
    limit: float = getattr(_CLOSE_IN_LOWER_PRECISION if is_coarse else _CLOSE, deviation.kind)
    return deviation.size <= deviation.allowed + limit * (_LATE_FACTOR if deviation.is_late else 1)


def _is_telling(deviation: _Deviation, floor: float) -> bool:
    return deviation.is_total and (deviation.size <= floor or deviation.allowed <= getattr(_TELLING, deviation.kind))


def _why_unverified(kind: str, deviations: list[_Deviation]) -> str:
    if any(each.kind == kind for each in deviations):
        return f"The unchanged program's own {kind} varies too much from run to run to compare with."
    return {"loss": "No loss", "outputs": "No model's output", "weights": "No change of the weights"}[
        kind
    ] + " was seen."


def _of_losses(baseline: Evidence, control: Evidence, changed: Evidence, floor: float) -> Iterator[_Deviation]:
    count = min(len(each.losses) for each in (baseline, control, changed))
    old = np.array(baseline.losses[:count])
    usable = np.abs(old[np.isfinite(old)])
    if not usable.any():
        return
    scale = np.fmax(
        np.where(np.isfinite(old), np.abs(old), 0), np.median(usable) or usable.mean()
    )  # A loss may cross 0.
    own, sizes = (_distances(old, each.losses[:count]) / scale for each in (control, changed))
    so_far = np.maximum.accumulate(own)
    for update, size in enumerate(sizes):
        allowed = max(floor, _TIMES_THE_CONTROL * so_far[min(update + _UPDATES_AHEAD, count - 1)])
        if np.isfinite(old[update]) or size:
            yield _Deviation("loss", float(size), float(allowed), is_late=update >= _EARLY)


def _have_like_outputs(baseline: Evidence, changed: Evidence) -> bool:
    """Say whether each output of the baseline has a partner, as far as the changed run went."""
    last_step = max((int(key.split()[0]) for key in changed.outputs), default=0)
    wanted = (key for key in baseline.outputs if int(key.split()[0]) <= last_step and key.endswith(" 0"))
    return all(_output_distance(baseline.outputs[key], changed.outputs.get(key)) is not None for key in wanted)


def _of_outputs(baseline: Evidence, control: Evidence, changed: Evidence, floor: float) -> Iterator[_Deviation]:
    # A step's calls are told apart by their order alone, so a step that has gained or lost one is passed over.
    uneven = {key.split()[0] for key in baseline.outputs.keys() ^ changed.outputs.keys() if key.endswith(" 0")}
    so_far, pending = 0.0, []
    for key, old in baseline.outputs.items():
        step = key.split()[0]
        so_far = max(so_far, _output_distance(old, control.outputs.get(key)) or 0)
        size = _output_distance(old, changed.outputs.get(key))
        if size is not None and not (baseline.losses and step in uneven) and (size or any(old.values)):
            pending.append((int(step), size, so_far))
    for place, (step_number, size, _) in enumerate(pending):
        own = pending[min(place + _UPDATES_AHEAD, len(pending) - 1)][2]
        yield _Deviation("outputs", size, max(floor, _TIMES_THE_CONTROL * own), is_late=step_number >= _EARLY)


def _have_like_rows(baseline: Evidence, changed: Evidence) -> bool:
    """A larger batch may reach beyond the baseline's warm-up, so the changed run can have more rows."""
    pairs = (zip_longest(rows, changed.rows.get(key, [])[: len(rows)]) for key, rows in baseline.rows.items())
    return all(old and new and _row_distance(old, new) is not None for old, new in chain.from_iterable(pairs))


def _of_rows(baseline: Evidence, control: Evidence, changed: Evidence, floor: float) -> Iterator[_Deviation]:
    for key, rows in baseline.rows.items():
        own = max((each or 0 for each in map(_row_distance, rows, control.rows.get(key, ()))), default=0)
        for old, size in zip(rows, map(_row_distance, rows, changed.rows[key]), strict=True):
            if size or any(old.whole.values):
                yield _Deviation("outputs", size or 0, max(floor, _TIMES_THE_CONTROL * own))


def _row_distance(old: RowSample, new: RowSample) -> float | None:
    alike = next((each for each in (old.whole, old.last_position) if each and each.count == new.whole.count), None)
    return _relative(alike.values, new.whole.values) if alike else None


def _output_distance(old: OutputSample, new: OutputSample | None) -> float | None:
    if new is not None and old.shape == new.shape:
        of_norms = _relative([old.norm], [new.norm]) if np.isfinite(old.norm) else 0
        return max(_relative(old.values, new.values), of_norms)
    if new is None or not (old.last_position and new.last_position) or old.shape[::2] != new.shape[::2]:
        return None
    # Of two longer sequences, one may end in padding that the other has lost.
    return _relative(old.last_position, new.last_position) if 1 in (old.shape[1], new.shape[1]) else None


def _of_weights(
    baseline: Evidence, control: Evidence, changed: Evidence, moment: str, floor: float
) -> Iterator[_Deviation]:
    """Compare how the weights have moved: all of them together, and each tensor by its median element.

    Adam moves an element with no gradient to speak of by a whole step either way, which a median passes over.
    """
    old, own, new = (_moves(each, moment) for each in (baseline, control, changed))
    moved = [name for name in old if old[name].any() or (name in new and new[name].any())]
    if not moved or any(name not in new or name not in own for name in moved):
        return
    is_late = moment == "last"
    together = [np.concatenate([moves[name] for name in moved]) for moves in (old, own, new)]
    of_all = [_distances(together[0], each).sum() / np.nansum(np.abs(together[0])) for each in together[1:]]
    yield _Deviation("weights", float(of_all[1]), max(floor, _TIMES_THE_CONTROL * float(of_all[0])), is_late)
    sizes = {name: (_median_distance(old[name], own[name]), _median_distance(old[name], new[name])) for name in moved}
    usual = float(np.median([each[0] for each in sizes.values()]))
    for name, (of_control, size) in sizes.items():
        if np.count_nonzero(old[name]) >= _FEWEST_ELEMENTS or np.count_nonzero(new[name]) >= _FEWEST_ELEMENTS:
            # A weight cannot move by less than its last digit.
            digit = changed.precision.weights * np.median(np.abs(baseline.weights[moment][name]))
            rounding = digit / (np.abs(old[name]).max() or np.inf)
            allowed = _TIMES_THE_CONTROL * max(floor, of_control, usual, float(of_all[0]), float(rounding))
            yield _Deviation("weights", size, allowed, is_late, is_total=False)


def _have_updates_of_like_size(baseline: Evidence, control: Evidence, changed: Evidence) -> bool:
    """A lower precision turns updates a little, but unlike another learning rate it does not lengthen them."""
    old, own, new = (
        sum(np.nansum(np.abs(move)) for move in _moves(each, "early").values()) for each in (baseline, control, changed)
    )
    return bool(abs(new - old) <= _UPDATE_SIZE_IN_LOWER_PRECISION * old + _TIMES_THE_CONTROL * abs(own - old))


def _moves(evidence: Evidence, moment: str) -> dict[str, Array]:
    first, later = evidence.weights.get("first", {}), evidence.weights.get(moment, {})
    pairs = ((name, first[name], values) for name, values in later.items() if len(values) == len(first[name]))
    return {name: np.where(np.equal(before, after), 0, np.subtract(after, before)) for name, before, after in pairs}


def _median_distance(old: Array, new: Array) -> float:
    moved = (old != 0) | (new != 0)
    distance = np.median(_distances(old[moved], new[moved])) if moved.any() else 0
    return float(distance / np.nanmean(np.abs(old[moved]))) if distance else 0


def _relative(old: ArrayLike, new: ArrayLike) -> float:
    values = np.asarray(old)
    distance = np.linalg.norm(_distances(values, new))
    return float(distance / np.linalg.norm(values[np.isfinite(values)])) if distance else 0


def _distances(old: Array, new: ArrayLike) -> Array:
    """A value that is not finite is no distance from its like, and endlessly far from any other."""
    values = np.asarray(new, float)
    is_alike = (old == values) | (np.isnan(old) & np.isnan(values))
    return np.where(is_alike, 0, np.nan_to_num(np.abs(old - values), nan=np.inf, posinf=np.inf))
