"""The step waits for its data."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepscope.analyses.common.stacks import Line, below_user_code
from stepscope.diagnose.budget.pieces import Activity, SampledPiece
from stepscope.diagnose.budget.samples import place_of
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest, total
from stepscope.diagnose.loaders import (
    ASKS_THE_SAMPLER,
    HAS_WORKERS,
    RECEIVES,
    STARTS_OR_STOPS_WORKERS,
    LoaderWorkers,
    busiest,
    under,
)
from stepscope.diagnose.remedies import WORKER_SETTINGS, framework_of
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import ms

# What handing over a batch takes even where the samples are ready.
_NS_PER_BATCH = 300_000
_NS_PER_SAMPLE = 12_000
_MOSTLY_IDLE = 0.1
_NOTICEABLE_NS = 1_000


class _Cause(NamedTuple):
    title: str
    fix: str
    evidence: list[str]
    place: Line | None = None
    saved: float = 0.95  # of the avoidable wait
    spread: tuple[float, float] = (0.6, 1.05)


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    pieces = ledger.sampled(Activity.INPUT)
    if not pieces:
        return
    (steps,) = ledger.rows(
        f"""
        SELECT coalesce(avg(samples), 0) AS samples, median(input_ns) AS usual_ns, avg(input_ns) AS mean_ns
        FROM steps WHERE process = $1 AND {ledger.scope.ordinary}
        """
    )
    waited, restarting = total(pieces), total(under(pieces, STARTS_OR_STOPS_WORKERS))
    avoidable = 1 - (_NS_PER_BATCH + _NS_PER_SAMPLE * steps["samples"]) / waited
    evidence = [f"The host spends {ms(waited)} a step on input."]
    if steps["usual_ns"] < steps["mean_ns"] / 2:
        usually = f"wait only {ms(steps['usual_ns'])}" if steps["usual_ns"] >= _NOTICEABLE_NS else "do not wait"
        evidence.append(f"Most steps {usually}, so the median step hides it.")
    has_workers = total(under(pieces, HAS_WORKERS)) > waited / 2
    has_workers |= any("_MultiProcessingDataLoaderIter" in name for name in ledger.stretch.names)
    if restarting > 0.3 * waited or (restarting and steps["usual_ns"] < steps["mean_ns"] / 4):
        cause = _restarts(restarting, waited)
    elif total(in_sampler := under(pieces, ASKS_THE_SAMPLER)) > waited / 2:
        pieces, cause = in_sampler, _sampler(in_sampler)
    else:
        cause = _workers(ledger, pieces) if has_workers else _same_process(ledger, pieces)
    cuts = cut(pieces, avoidable * cause.saved)
    yield Candidate(
        "input_wait", cause.title, cause.fix, evidence + cause.evidence, cuts, cause.spread, place=cause.place
    )


def _restarts(restarting: float, waited: float) -> _Cause:
    return _Cause(
        "DataLoader workers are restarted every epoch",
        "Pass persistent_workers=True to the DataLoader.",
        [f"Starting and stopping workers takes {ms(restarting)} of that; the rest waits for them."],
        saved=(restarting + 0.7 * (waited - restarting)) / waited,
        spread=(0.7, 1.2),
    )


def _sampler(pieces: list[SampledPiece]) -> _Cause:
    return _Cause(
        "Waiting for the DataLoader's sampler",
        "Work out the batches' indices once an epoch, or cache them. Workers cannot help, since they do not run it.",
        [f"The sampler takes {ms(total(pieces))} of that."],
    )


def _workers(ledger: StepBudget, pieces: list[SampledPiece]) -> _Cause:
    workers, waited = LoaderWorkers(ledger), total(pieces)
    count = workers.count
    if workers.share_loading < _MOSTLY_IDLE and total(under(pieces, RECEIVES)) > waited / 2:
        return _Cause(
            "Batches take longer to hand over from the workers than to make",
            f"Set {_workers_setting(pieces)}=0, or return fewer and smaller tensors from the dataset.",
            [f"No worker is loading for more than {max(workers.share_loading, 0.01):.0%} of its time."],
            saved=1 - workers.share_loading * count * ledger.times.step_ns / waited,
        )
    has_spare_core = not count or count + 1 < (ledger.process["cores"] or math.inf)
    more = f", or raise {_workers_setting(pieces)}" * has_spare_core
    return _Cause(
        f"Waiting for {count} DataLoader worker{'s' * (count > 1)}" if count else "Waiting for DataLoader workers",
        f"The workers cannot keep up. Make this work cheaper, or do it once and cache it{more}.",
        busiest(workers.loading, "the workers' time"),
        _first(heaviest((place_of(frames), ns) for frames, ns in workers.loading)),
    )


def _same_process(ledger: StepBudget, pieces: list[SampledPiece]) -> _Cause:
    # The loop's own line holds torch's collating, which matters less than any of the user's code in the loader.
    inside = [
        each
        for each in pieces
        if not any("torch/utils/data" in (frame.file or "") for frame in below_user_code(each.frames))
    ]
    lines = heaviest((each.place, each.ns) for each in inside) if total(inside) > total(pieces) / 4 else []
    if not any(each.frames for each in pieces):  # a trace can have lines for its operators alone
        lines = heaviest((each.place, each.host_ns) for each in ledger.loading_operations())
    if not ledger.on_gpu and (ledger.process["threads"] or 0) >= (ledger.process["cores"] or math.inf):
        otherwise = " or do it for a whole batch at a time. Workers would save less, since the model uses every core"
    elif any(each.phase == "input" for each in pieces):
        otherwise = f" do it for a whole batch at a time, or set {_workers_setting(pieces)}"
    else:
        otherwise = " do it for a whole batch at a time, or make batches in a DataLoader with workers"
    return _Cause(
        "Waiting for data that is made in the same process",
        f"Do this work once and cache it,{otherwise}.",
        busiest([(each.frames, each.ns) for each in pieces], "loading"),
        _first(lines),
    )


def _workers_setting(pieces: list[SampledPiece]) -> str:
    return WORKER_SETTINGS.get(framework_of(pieces), "num_workers")


def _first(lines: list[tuple[Line, int]]) -> Line | None:
    return lines[0][0] if lines else None
