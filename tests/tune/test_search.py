"""What the search says of a gain that it does not hand over."""

from types import SimpleNamespace

import pytest

from stepscope.tune.candidates import Patch
from stepscope.tune.measuring.speed import Speedup
from stepscope.tune.search import Search


def entry(*speedup):
    passed = {"is_whole": True, "verdict": SimpleNamespace(results="same"), "failure": None, "rounds": [1]}
    return SimpleNamespace(speedup=Speedup(*speedup), one_off_ns=0, speedup_once_compiled=None, **passed)


@pytest.mark.parametrize(("low", "is_confirmed"), [(0.99, False), (1.02, True)])
def test_a_gain_that_fresh_runs_do_not_confirm_gets_their_figure(low, is_confirmed):
    change = SimpleNamespace(label="fused=True", compiles=False, lowers_precision=False, group="fused")
    fused = SimpleNamespace(change=change, entry=entry(1.14, 1.05, 1.24), on_top_of=[], way=SimpleNamespace(edits=[1]))
    bench = SimpleNamespace(step_ns=10**7, seconds_left=0, fills_memory=lambda _: False, speedup=lambda it: it.speedup)
    search = Search(bench, SimpleNamespace(steps=50, has_ended=True), [fused], print)
    search._combined["fix.patch"].append(Patch([fused], entry(1.06, low, 1.13)))
    assert bool(search.patches()) == is_confirmed == (search.doubt_about(fused) is None)
    assert is_confirmed or "did not confirm it: they gave 1.06x (0.99 to 1.13)" in search.doubt_about(fused)
