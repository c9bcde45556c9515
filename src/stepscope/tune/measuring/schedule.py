"""Decides from the survey which steps a trial runs, and how many trials can be alive at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from stepscope.contract.errors import StepscopeError
from stepscope.contract.machine import free_memory
from stepscope.contract.trials import Batching, Survey, TrialPlan

_MOST_WARMUP_STEPS = 5
_FEWEST_STEPS = 20
_FEWEST_RUNS = 5  # A baseline, a control and a change, and then the patch and its baseline.
_MOST_LAPS = 12
_SHORTEST_LAP_NS = 150_000_000  # A thawed process finds its caches cold, and a GPU its queue empty.
_FEWEST_LAPS = 4
_NS_BETWEEN_OUTPUTS = 10_000_000
_MOST_OUTPUT_STEPS = 200
_MOST_ALIVE = 6
_GROWTH = 1.5  # A change may take this much more memory than the baseline.
_CUDA_CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Reshaping:
    """Says how to compare a change that gives the models inputs of other shapes."""

    # The variables in which the program's loop gathers its results. None says that a library's code takes them.
    results: tuple[str, ...] | None
    batching: Batching | None = None


class Schedule(NamedTuple):
    plan: TrialPlan
    laps: list[int]  # The steps in each.
    most_alive: int  # With 1, the versions run one after the other.

    @property
    def steps(self) -> int:
        return self.plan.warmup_steps + sum(self.laps)


def schedule_for(survey: Survey, seconds: float = math.inf, is_for_a_patch: bool = False) -> Schedule:
    """A trial runs the steps of the recording, which the program is known to have, or fewer if time is short."""
    if survey.steps < 4:
        raise StepscopeError(f"the program made only {survey.steps} of the 4 steps that a trial needs")
    step_ns = survey.loop_ns / (survey.steps - 1)
    affordable = (1e9 * seconds / _FEWEST_RUNS - survey.lead_ns) / step_ns
    steps = int(min(survey.steps, max(affordable, survey.steps / 3, _FEWEST_STEPS)))
    warmup = min(max(steps // 4, 2), _MOST_WARMUP_STEPS)
    timed = steps - warmup
    count = min(max(int(timed * step_ns / _SHORTEST_LAP_NS), _FEWEST_LAPS), _MOST_LAPS, timed)
    plan = TrialPlan(
        step_source=survey.step_source,
        warmup_steps=warmup,
        steps_between_outputs=math.ceil(max(_NS_BETWEEN_OUTPUTS / step_ns, survey.steps / _MOST_OUTPUT_STEPS)),
        # Where nothing is trained, what counts is what the program makes of its model's outputs.
        samples_variables=is_for_a_patch and not (survey.backward or survey.optimizers),
    )
    return Schedule(plan, _shared_out(timed, count), _most_alive(survey))


def most_steps_in_a_batch(survey: Survey, steps: int) -> int:
    """Return how many of these steps one batch may hold, if there is to be one for warm-up and one for each lap."""
    return steps // (1 + _FEWEST_LAPS + survey.has_ended)  # Only the start of another shows the end of the last.


def fitted(schedule: Schedule, survey: Survey, reshapings: Sequence[Reshaping]) -> Schedule:
    """Have the trials gather what these changes are checked by, and end each lap where a larger batch ends too."""
    if survey.backward or survey.optimizers or not reshapings:  # Losses and weights have no shape to change.
        return schedule
    names = sorted({name for each in reshapings for name in each.results or ()})
    plan = replace(schedule.plan, samples_rows=True, result_names=names)
    if not (batchings := [each.batching for each in reshapings if each.batching]):
        return schedule._replace(plan=plan)
    largest = max(batchings, key=lambda each: each.wanted)
    steps = largest.wanted // largest.present
    available = largest.samples // largest.wanted - survey.has_ended
    timed = max(min(schedule.steps // steps, available) - 1, _FEWEST_LAPS)
    laps = [steps * batches for batches in _shared_out(timed, min(len(schedule.laps), timed))]
    return schedule._replace(
        plan=replace(plan, warmup_steps=steps, counted=(largest.model, largest.present)), laps=laps
    )


def _shared_out(total: int, parts: int) -> list[int]:
    return [end - start for start, end in pairwise(total * part // parts for part in range(parts + 1))]


def _most_alive(survey: Survey) -> int:
    if survey.world_size:  # Two jobs would meet at one port.
        return 1
    workers = max((int(each.made.settings.get("num_workers") or 0) for each in survey.loaders), default=0)
    room = free_memory() / (survey.host_bytes * (_GROWTH + workers / 2))
    if survey.device_type != "cpu":
        free = survey.device_free_bytes + survey.device_bytes
        room = min(room, free / (_GROWTH * survey.device_bytes + _CUDA_CONTEXT_BYTES))
    return max(int(min(room, _MOST_ALIVE)), 1)
