"""Decides from the survey which steps a trial runs, and how many trials can be alive at once."""

import math
from itertools import pairwise
from typing import NamedTuple

from stepscope.contract.errors import StepscopeError
from stepscope.contract.machine import free_memory
from stepscope.contract.trials import Survey, TrialPlan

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
    laps = [end - start for start, end in pairwise(timed * lap // count for lap in range(count + 1))]
    return Schedule(plan, laps, _most_alive(survey))


def _most_alive(survey: Survey) -> int:
    if survey.world_size:  # Two jobs would meet at one port.
        return 1
    workers = max((int(each.made.settings.get("num_workers") or 0) for each in survey.loaders), default=0)
    room = free_memory() / (survey.host_bytes * (_GROWTH + workers / 2))
    if survey.device_type != "cpu":
        free = survey.device_free_bytes + survey.device_bytes
        room = min(room, free / (_GROWTH * survey.device_bytes + _CUDA_CONTEXT_BYTES))
    return max(int(min(room, _MOST_ALIVE)), 1)
