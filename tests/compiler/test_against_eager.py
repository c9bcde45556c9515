"""Whether compiling beats eager mode, and after how many steps, from figures that are worked by hand."""

from types import SimpleNamespace

import pytest

from stepscope.analyses.compile.overview import COMPILE_OFF, COMPILE_ON, _against_eager
from stepscope.tune.measuring.speed import Speedup
from stepscope.tune.search import Search

MS, S = 10**6, 10**9


def verdict(label, status, speedup, **more):
    row = {"label": label, "status": status, "speedup": speedup, "on_top_of": [], **more}
    found = _against_eager({"trials": [row], "tuning": {"step_ns": 100 * MS}}, compile_ns=30 * S, step_ns=20 * MS)
    return found["verdict"], pytest.approx(found["speedup"]), found["one_off_ns"], found["payback_step"]


def test_a_program_that_compiles_is_compared_with_its_eager_trial():
    # Eager steps of 125 ms lose 25 ms each, which makes up 30 s in 1,200 steps.
    assert verdict(COMPILE_OFF, "slower", 0.8) == ("faster", 1.25, 30 * S, 1200)
    assert verdict(COMPILE_OFF, "faster", 1.25) == ("slower", 0.8, 30 * S, None)
    assert verdict(COMPILE_OFF, "no_gain", 1.01)[0] == "no_difference"


def test_steps_in_which_the_baseline_compiled_do_not_count_against_it():
    assert verdict(COMPILE_OFF, "faster", 4, steady_speedup=0.5) == ("faster", 2, 30 * S, 1500)


def test_an_eager_program_is_compared_with_its_compiled_trial():
    assert verdict(COMPILE_ON, "faster", 2, one_off_ns=5 * S, payback_step=100) == ("faster", 2, 5 * S, 100)


@pytest.mark.parametrize(
    ("dynamic", "steps", "reason"),
    [(4.05, 10**6, "eager steps are as fast"), (5, 5999, "ends before it has paid back"), (5, 6000, None)],
)
def test_a_patch_keeps_compiling_only_if_that_beats_eager_mode(dynamic, steps, reason):
    """Eager steps take 25 ms. At 20 ms, 30 s of compiling are paid back in 6,000 steps."""

    def contender(label, speedup):
        passed = {"is_whole": True, "verdict": SimpleNamespace(results="same"), "failure": None}
        entry = SimpleNamespace(speedup=speedup, one_off_ns=0, speedup_once_compiled=None, **passed)
        return SimpleNamespace(change=SimpleNamespace(label=label, compiles=label != COMPILE_OFF), entry=entry)

    bench = SimpleNamespace(step_ns=100 * MS, seconds_left=0, fills_memory=lambda entry: False)
    bench.speedup = lambda entry: Speedup(entry.speedup, entry.speedup * 0.9, entry.speedup * 1.1)
    contenders = [contender("dynamic=True", dynamic), contender(COMPILE_OFF, 4)]
    search = Search(bench, SimpleNamespace(steps=steps, has_ended=True, compile_ns=30 * S), contenders, print)
    compiled, eager = map(search.reason_to_leave_out, contenders)
    assert eager is None and (reason in compiled if reason else compiled is None)
