"""When windows open and close, with no torch at work and a clock that only the test moves."""

import math
import random
from dataclasses import dataclass

import pytest

from stepscope.capture.windows.policies import (
    Automatic,
    Scheduled,
    Triggered,
    TriggerRequest,
    limit_reached,
)
from stepscope.capture.windows.schedules import Turn, cycle
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.step_detector import Progress, StepBoundary
from stepscope.contract.layout import WindowLimits

MS = 1_000_000
DEFAULTS = WindowLimits(start=5, steps=3, events=200_000, seconds=30, memory_steps=1)
OPTIMIZER, MODULE = (StepBoundary.OPTIMIZER, 0), (StepBoundary.MODULE, 0)


@dataclass(eq=False)
class Window:
    collectors: tuple
    first: int
    is_open: bool
    steps: int = 0
    ended_by: str | None = None
    is_saved: bool = True
    ran_out_of_memory: bool = False

    @property
    def settings(self):
        return self.collectors[0]


class Job:
    """Does at once whatever the policy asks."""

    def __init__(self, kind, *settings):
        self.progress = Progress()
        self.policy = kind(*settings, self.progress) if settings else kind()
        self.window, self.kept, self.warm_ups = None, [], []
        self.clock = self.number = 0

    def steps(
        self, count, source=OPTIMIZER, length=20 * MS, growing_bytes=0, gives_pages_back=False, is_on_a_gpu=False
    ):
        self.progress.growing_bytes, self.progress.gives_pages_back = growing_bytes, gives_pages_back
        self.progress.is_on_a_gpu = is_on_a_gpu
        for _ in range(count):
            self.clock, self.number = self.clock + length, self.number + 1
            assert self.progress.count(source, self.clock)
            if self.policy.step_ended() and self.window and self.window.is_open:
                self.window.steps += 1
            self.follow(is_step_end=True)
        return self

    def follow(self, is_step_end=False):
        if self.window and (reason := self.policy.reason_to_close(self.window)):
            self.close(reason)
        if not (self.window and self.window.is_open) and (turn := self.policy.turn_to_open(is_step_end)):
            self.window = Window(turn.collectors, self.number, is_open=not turn.is_warmup)
            self.warm_ups.append(self.number) if turn.is_warmup else self.policy.opened()
        return self

    def close(self, reason):
        window, self.window = self.window, None
        if window.is_open:
            window.ended_by = reason
            unwanted = self.policy.closed(window)
            self.kept = [each for each in [*self.kept, window] if each not in unwanted]
        return self

    @property
    def windows(self):
        return [(each.collectors[0].name, each.first, each.steps) for each in self.kept]


def started(limits=DEFAULTS):
    job = Job(Automatic, limits)
    job.policy.offer_start(True)
    job.follow().policy.offer_start(False)
    return job


@pytest.mark.parametrize(
    ("steps", "windows"),
    [
        (0, [("Operators", 0, 0)]),
        (2, [("Operators", 0, 0)]),
        (5, [("Operators", 0, 0), ("Memory", 2, 1)]),
        (6, [("Memory", 2, 1), ("Operators", 5, 1)]),
        (500, [("Memory", 2, 1), ("Operators", 5, 3)]),
    ],
)
def test_a_program_of_any_length_keeps_the_best_windows_that_it_reached(steps, windows):
    job = started().steps(steps)
    assert (job.close("exit") if job.window else job).windows == windows


def test_a_more_trusted_pace_starts_the_count_again_and_replaces_the_windows():
    job = started().steps(20, MODULE)
    assert job.windows == [("Memory", 2, 1), ("Operators", 5, 3)]
    assert job.steps(20).windows == [("Memory", 22, 1), ("Operators", 25, 3)]


def test_a_window_from_the_start_outlasts_a_change_of_source():
    assert started(DEFAULTS._replace(start=0)).steps(1, MODULE).steps(9).windows[0] == ("Operators", 0, 3)


def test_no_steps_means_no_window_even_for_a_leak():
    assert started(DEFAULTS._replace(steps=0)).steps(50, growing_bytes=1e6).windows == []


def test_a_pause_cuts_the_window_into_parts_that_cover_its_steps_together():
    job = started().steps(6).close("pause").follow().steps(9)
    assert job.windows[1:] == [("Operators", 5, 1), ("Operators", 6, 2)]


def test_an_interruption_as_the_last_step_ends_adds_no_part():
    job = started().steps(7)
    job.window.steps += 1
    assert job.close("call").follow().steps(9).windows[1:] == [("Operators", 5, 3)]


def test_a_window_that_had_to_give_up_its_shapes_is_taken_again_whole():
    assert started().steps(6).close("shapes").follow().steps(9).windows[1:] == [("Operators", 7, 3)]


def test_a_job_that_gives_pages_back_keeps_its_first_steps_free_of_windows():
    assert started().steps(20, gives_pages_back=True).windows == [("Operators", 5, 3), ("Memory", 8, 1)]


def test_a_gpu_is_warmed_up_one_step_ahead():
    assert started().steps(20, is_on_a_gpu=True).warm_ups == [4]
    assert started().steps(20).warm_ups == []


def test_growing_memory_gets_a_window_again_only_if_it_grows_much_faster():
    job = started().steps(10).steps(20, growing_bytes=1000).steps(20, growing_bytes=3000).steps(9, growing_bytes=5000)
    assert job.windows[2:] == [("Memory", 11, 3), ("Memory", 51, 3)]


def test_a_policy_is_content_only_once_no_step_can_change_its_mind():
    job = started()
    assert [number for number in range(1, 13) if job.steps(1).policy.is_idle] == [9, 10, 11, 12]
    assert not job.steps(9, growing_bytes=1000).policy.is_idle
    assert job.steps(9).policy.is_idle


def test_a_step_at_a_less_trusted_pace_is_not_counted():
    progress = Progress()
    counted = [progress.count(source, end) for end, source in enumerate([MODULE, MODULE, OPTIMIZER, MODULE, OPTIMIZER])]
    assert (counted, progress.steps, progress.ends) == ([True, True, True, False, True], 2, (1, 2, 4))


def test_cupti_is_wanted_only_within_ten_steps_of_the_window():
    job = started(DEFAULTS._replace(start=30))
    assert [number for number in range(1, 50) if job.steps(1).policy.is_due_soon] == list(range(20, 33))


@pytest.mark.parametrize(("is_on_a_gpu", "first"), [(False, 11), (True, 12)])
def test_a_request_opens_at_the_next_steps_end(is_on_a_gpu, first):
    job = Job(Triggered, DEFAULTS).steps(10)
    job.policy.request = request = TriggerRequest(1, steps=2, start=job.policy.start_for(ranks=1))
    job.steps(first - 10, is_on_a_gpu=is_on_a_gpu)
    assert request.start == first
    assert job.steps(2, is_on_a_gpu=is_on_a_gpu).windows == [("Operators", first, 2)]


@pytest.mark.parametrize(("length", "start"), [(20 * MS, 111), (700 * MS, 14), (5000 * MS, 12)])
def test_ranks_name_a_step_that_is_two_seconds_ahead(length, start):
    assert Job(Triggered, DEFAULTS).steps(10, length=length).policy.start_for(ranks=8) == start


class Named(Trace):
    name = "Named"


@pytest.mark.parametrize("seed", range(20))
def test_a_cycles_windows_are_its_active_steps(seed):
    chance = random.Random(seed)
    skip, wait, warmup, active, repeat = (chance.randint(least, 3) for least in (0, 0, 0, 1, 1))
    schedule = cycle(skip=skip, wait=wait, warmup=warmup, active=active, repeat=repeat).of((Named(),))
    policy = (job := Job(Scheduled)).policy
    for job.number in range(40):
        policy.take_turn(turn := schedule(job.number))
        job.follow()
        if job.window and job.window.is_open:
            job.window.steps += 1
        if turn and turn.is_last:
            policy.end_window(is_open=True)
            job.follow()
    length = wait + warmup + active
    assert job.windows == [("Named", skip + wait + warmup + done * length, active) for done in range(repeat)]


def test_a_full_window_stays_closed_until_the_schedule_has_a_gap():
    policy, turn = (job := Job(Scheduled)).policy, Turn((Named(),))
    policy.take_turn(turn)
    job.follow().close("events")
    policy.take_turn(turn)
    assert job.follow().window is None
    policy.take_turn(None)
    policy.take_turn(turn)
    assert job.follow().window


@pytest.mark.parametrize(
    ("elapsed", "events", "lines", "growth", "reason"),
    [
        (999 * MS, 100, 50, 1, None),
        (1001 * MS, 0, 0, 1, "time"),
        (501 * MS, 0, 0, 2, "time"),
        (0, 101, 0, 1, "events"),
        (0, 67, 0, 1.5, "events"),
        (0, 0, 51, 1, "events"),
    ],
)
def test_limits_look_one_step_ahead(elapsed, events, lines, growth, reason):
    assert limit_reached(Trace(max_seconds=1, max_events=100, max_lines=50), elapsed, events, lines, growth) == reason
    assert limit_reached(Trace(max_seconds=math.inf), elapsed, events, lines, growth) is None


def test_the_inspection_follows_the_window_at_once_and_is_taken_again_for_a_better_loop():
    def windows(job):
        return [(each.settings.name, each.first, each.steps) for each in job.kept]

    job = Job(Automatic, DEFAULTS._replace(inspects=True)).steps(20, MODULE)
    assert windows(job) == [("Memory", 2, 1), ("Operators", 5, 3), ("Inspection", 8, 2)]
    assert windows(job.steps(20)) == [("Memory", 22, 1), ("Operators", 25, 3), ("Inspection", 28, 2)]
    assert job.policy.is_idle
