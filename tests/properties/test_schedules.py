"""Schedules, against a list of steps that is written out in full."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepscope
from properties.generated import repeatable
from stepscope.capture.windows.schedules import schedule_of

STEPS = 30

few = st.integers(0, 3)
cycles = st.fixed_dictionaries({"active": st.integers(1, 3), "wait": few, "warmup": few, "repeat": few, "skip": few})
ranges = st.lists(
    st.tuples(st.integers(0, STEPS), st.integers(1, 5)).map(lambda each: (each[0], sum(each))), max_size=5
)


class Diary:
    def __init__(self):
        self.windows = []

    def start(self, window):
        pass

    def stop(self, window):
        self.windows.append((window.first_step, window.steps))


def written_out(active, wait, warmup, repeat, skip):
    """A letter for each step: w for warm-up, a for active, and z for the last of a window."""
    once = "." * wait + "w" * warmup + "a" * (active - 1) + "z"
    return ("." * skip + once * (repeat or STEPS) + "." * STEPS)[:STEPS]


def letters(schedule):
    turns = map(schedule, range(STEPS))
    return "".join("." if not turn else "w" if turn.is_warmup else "z" if turn.is_last else "a" for turn in turns)


@repeatable
@given(cycles)
def test_a_cycle_is_its_pattern_repeated(counts):
    assert letters(schedule_of(stepscope.cycle(**counts), None)) == written_out(**counts)


@repeatable
@given(ranges)
def test_ranges_are_followed_in_any_order_unless_they_share_a_step(pairs):
    entries = [(Diary(), first, stop) for first, stop in pairs]
    if any(set(range(*one)) & set(range(*other)) for one, other in combinations(pairs, 2)):
        with pytest.raises(stepscope.ScheduleError, match="overlap"):
            schedule_of(entries, None)
        return
    expected = [None] * (STEPS + 5)
    for diary, first, stop in entries:
        expected[first:stop] = [((diary,), False, step == stop - 1) for step in range(first, stop)]
    assert list(map(schedule_of(entries, None), range(STEPS + 5))) == expected


@settings(repeatable, max_examples=30)
@given(cycles, st.integers(1, STEPS))
def test_a_profile_opens_a_window_for_each_run_of_active_steps(tmp_path_factory, counts, steps):
    expected, first = [], None
    for step, letter in enumerate(written_out(**counts)[:steps]):
        first = step if first is None and letter in "az" else first
        if first is not None and (letter == "z" or step == steps - 1):
            expected.append((first, step - first + 1))
            first = None
    diary, folder = Diary(), tmp_path_factory.mktemp("profile")
    with stepscope.profile(folder, collectors=diary, schedule=stepscope.cycle(**counts)) as profile:
        for _ in range(steps):
            profile.step()
    assert [window for window in diary.windows if window[1]] == expected
