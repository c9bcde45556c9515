"""The step waits for its data."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from stepscope.analyses.common.stacks import NO_LINE, Line, below_user_code
from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity, is_in_data_loader, place_of
from stepscope.diagnose.assumptions import Gain
from stepscope.diagnose.budget.pieces import SampledPiece, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, framework_of, heaviest_line, is_most_of, rule
from stepscope.diagnose.loaders import is_fetching, loader_workers
from stepscope.diagnose.remedies import Advice, LoaderOption, Remedy, WorkerCount
from stepscope.diagnose.slow_calls import Stack, slow_call
from stepscope.diagnose.wording import at, time_each_step

_RESTARTS_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter\.(__init__|_shutdown_workers|__del__)")
_HAS_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter|_try_get_data")
_RECEIVES = re.compile(r"_try_get_data")
_ASKS_THE_SAMPLER = re.compile(r"_BaseDataLoaderIter\._next_index")
_WORKER_SETTINGS: dict[str | None, str] = {"Trainer": "dataloader_num_workers"}

# Restarts are the cause if they are this share of the wait, or if the median wait is below that share of the mean.
_MUCH_RESTARTING = 0.3
_RARELY_WAITING = 0.25
_MOSTLY_IDLE = 0.1  # of a worker's time
_MUCH_IN_OWN_CODE = 0.25  # of the wait
_NOTICEABLE_NS = 1_000
_LEAST_SHARE_QUOTED = 0.01


class _Cause(NamedTuple):
    title: str
    remedy: Remedy
    evidence: list[str]
    place: Line | None = None
    gain: Gain = assumptions.CHEAPER_LOADING  # Its share is of the wait that is not the handing over of batches.


@rule(
    "input_wait",
    finds="Slow loading, in the process, in a sampler or inside workers; workers restarted each epoch, or idle while "
    "batches are handed over. Also Python and I/O in your own functions with names like `get_batch` or `__next__`. "
    "A slow library call is named",
    leaves=f"{assumptions.CHEAPER_LOADING.left:.0%}, and {duration(assumptions.HANDOVER_PER_BATCH_NS)} a batch and "
    f"{duration(assumptions.HANDOVER_PER_SAMPLE_NS)} a sample. Of a restart, "
    f"{assumptions.PERSISTENT_WORKERS.left:.0%} of the first batch's wait",
    seen_in=("stacks", "steps"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not (pieces := budget.sampled(Activity.INPUT)):
        return
    (steps,) = budget.rows(
        f"""
        SELECT coalesce(avg(samples), 0) AS samples, median(input_ns) AS usual_ns, avg(input_ns) AS mean_ns
        FROM steps WHERE process = $1 AND {budget.scope.ordinary}
        """
    )
    waited, restarting = total(pieces), total(_under(pieces, _RESTARTS_WORKERS))
    usual_ns, mean_ns = steps["usual_ns"], steps["mean_ns"]
    evidence = [f"The host spends {time_each_step(budget, waited)} on input."]
    if is_most_of(mean_ns - usual_ns, mean_ns):
        usually = f"wait only {duration(usual_ns)}" if usual_ns >= _NOTICEABLE_NS else "do not wait"
        evidence.append(f"Most steps {usually}, so the median step hides it.")
    if restarting > _MUCH_RESTARTING * waited or (restarting and usual_ns < _RARELY_WAITING * mean_ns):
        cause = _restarts(restarting, waited)
    elif is_most_of(total(in_sampler := _under(pieces, _ASKS_THE_SAMPLER)), waited):
        pieces, cause = in_sampler, _sampler(in_sampler)
    elif is_most_of(total(_under(pieces, _HAS_WORKERS)), waited) or _has_recorded_workers(budget):
        cause = _workers(budget, pieces)
    else:
        cause = _same_process(budget, pieces)
    handover_ns = assumptions.HANDOVER_PER_BATCH_NS + assumptions.HANDOVER_PER_SAMPLE_NS * steps["samples"]
    yield Candidate(
        title=cause.title,
        remedy=cause.remedy,
        evidence=evidence + cause.evidence,
        cuts=cut(pieces, (1 - handover_ns / waited) * cause.gain.share),
        spread=cause.gain.spread,
        place=cause.place,
    )


def _restarts(restarting: float, waited: float) -> _Cause:
    share, spread = assumptions.PERSISTENT_WORKERS
    return _Cause(
        "DataLoader workers are restarted every epoch",
        LoaderOption("persistent_workers", True),
        [f"Starting and stopping workers takes {duration(restarting)} of that; the rest waits for them."],
        gain=Gain((restarting + share * (waited - restarting)) / waited, spread),
    )


def _sampler(pieces: list[SampledPiece]) -> _Cause:
    advice = (
        "Work out the batches' indices once an epoch, or cache them. Workers cannot help, since they do not run it."
    )
    evidence = [f"The sampler takes {duration(total(pieces))} of that."]
    return _Cause("Waiting for the DataLoader's sampler", Advice(advice), evidence)


def _workers(budget: StepBudget, pieces: list[SampledPiece]) -> _Cause:
    (count, share_loading, loading), waited = loader_workers(budget, of_one_loader=True), total(pieces)
    if share_loading < _MOSTLY_IDLE and is_most_of(total(_under(pieces, _RECEIVES)), waited):
        return _Cause(
            "Batches take longer to hand over from the workers than to make",
            WorkerCount(_workers_setting(pieces), count, wanted=0),
            [f"No worker is loading for more than {max(share_loading, _LEAST_SHARE_QUOTED):.0%} of its time."],
            gain=assumptions.CHEAPER_LOADING._replace(share=1 - share_loading * count * budget.times.step_ns / waited),
        )
    remedy: Remedy = Advice("The workers cannot keep up. Make this work cheaper, or do it once and cache it.")
    if not count or count + 1 < (budget.process["cores"] or math.inf):
        remedy = WorkerCount(_workers_setting(pieces), count or None, _more_workers(budget, count))
    title = f"Waiting for {counted(count, 'DataLoader worker') if count else 'DataLoader workers'}"
    place = heaviest_line((place_of(frames), ns) for frames, _, ns in loading)
    return _with_its_call(_Cause(title, remedy, [], place), loading, "the workers' time")


def _same_process(budget: StepBudget, pieces: list[SampledPiece]) -> _Cause:
    # The loop's own line holds torch's collating, which matters less than any of the user's code in the loader.
    in_own_code = [each for each in pieces if not is_in_data_loader(below_user_code(each.frames))]
    place = None
    if not any(each.frames for each in pieces):  # A trace can have lines for its operators alone.
        place = heaviest_line((each.place, each.host_ns) for each in budget.loading_operations)
    elif total(in_own_code) > _MUCH_IN_OWN_CODE * total(pieces):
        place = heaviest_line((each.place, each.ns) for each in in_own_code)
    remedy: Remedy
    if not budget.on_gpu and (budget.process["threads"] or 0) >= (budget.process["cores"] or math.inf):
        remedy = Advice(
            "Do this work once and cache it, or do it for a whole batch at a time. Workers would save less, since the "
            "model uses every core."
        )
    elif any(each.phase == "input" for each in pieces):
        remedy = WorkerCount(_workers_setting(pieces), 0, _more_workers(budget, 0))
    else:
        remedy = Advice(
            "Do this work once and cache it, do it for a whole batch at a time, or make batches in a DataLoader with "
            "workers."
        )
    stacks = [Stack(each.frames, each.callee, each.ns) for each in pieces]
    return _with_its_call(
        _Cause("The loop waits for batches that are made in the main process", remedy, [], place), stacks, "loading"
    )


def _with_its_call(cause: _Cause, stacks: list[Stack], whole: str) -> _Cause:
    """Name the library call that loading spends its time in, or else the line."""
    if not (call := slow_call(stacks)):
        return cause._replace(evidence=_busiest(stacks, whole))
    evidence = [f"{call.share:.0%} of {whole} is in that call or in others with the same fix."]
    remedy = Advice(call.advice) if call.advice else cause.remedy
    return _Cause(f"{cause.title}, in {call.name}", remedy, evidence, call.place or cause.place)


def _busiest(stacks: list[Stack], whole: str) -> list[str]:
    """Name the user's line with the most time, or the library's function where the loader runs none of their code."""
    times: Counter[str] = Counter()
    for frames, _, ns in stacks:
        inner = below_user_code(frames)
        if is_fetching(inner) and (named := [frame for frame in inner if frame.file]):
            times[named[-1].in_words] += round(ns)
        elif (place := place_of(frames)) != NO_LINE:
            times[at(place)] += round(ns)
    in_all = sum(each.ns for each in stacks)
    return [f"{ns / in_all:.0%} of {whole} is in {name}." for name, ns in times.most_common(1) if ns]


def _under(pieces: list[SampledPiece], function: re.Pattern[str]) -> list[SampledPiece]:
    return [each for each in pieces if any(function.search(frame.function) for frame in each.frames)]


def _has_recorded_workers(budget: StepBudget) -> bool:
    return any("_MultiProcessingDataLoaderIter" in name for name in budget.recorded.names)


def _workers_setting(pieces: list[SampledPiece]) -> str:
    return _WORKER_SETTINGS.get(framework_of(pieces), "num_workers")


def _more_workers(budget: StepBudget, current: int) -> int:
    """Give a worker to every core but the stepping thread's, and in any case ask for one more than now."""
    cores: int = budget.process["cores"] or 0
    return max(cores - 1, current + 1)
