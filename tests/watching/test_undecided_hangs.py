"""Ranks in different collectives, of which neither is in the majority."""

from stepscope.launch.hangs.collectives import Collective
from stepscope.launch.hangs.evidence import Evidence, Process, Rank, Thread
from stepscope.launch.hangs.verdict import judge, judge_records
from stepscope.launch.log_tails import Frame

UNDECIDED = "The ranks are in different calls, and nothing shows which is the odd one. "


def test_both_sides_of_a_tie_in_the_records_are_named():
    """Rank 0 skips a rare barrier, and goes on to the usual sum."""
    usual = Collective("0", 7, "all_reduce", "Float[4]", False, True, 0, 6, "train.py", 20, "step")
    rare = Collective("0", 7, "barrier", "", False, True, 0, 0, "train.py", 31, "save")
    hang = judge_records({0: [usual], 1: [rare]}, 2)
    assert hang["diagnosis"] == UNDECIDED + (
        "As collective number 7 of process group 0, rank 0 called all_reduce of Float[4] at train.py:20; "
        "rank 1 called barrier at train.py:31."
    )
    assert [(each["ranks"], each["line"]) for each in hang["groups"]] == [([0], 20), ([1], 31)]
    assert "ranks 0 and 3 called" in judge_records({0: [usual], 1: [rare], 2: [rare], 3: [usual]}, 4)["diagnosis"]
    assert judge_records({0: [usual], 1: [rare], 2: [rare]}, 3)["diagnosis"].startswith("Rank 0 is at train.py:20")


def test_both_sides_of_a_tie_in_the_stacks_are_named():
    def waiting(rank, line, call):
        stack = [Frame("train.py", line, "step", True), Frame("/torch/distributed/distributed_c10d.py", 1, call, False)]
        return Rank(rank, Process(rank, threads=[Thread(0, stacks=[stack], blocker="lock")]), 2, steps=40)

    ranks = [waiting(0, 20, "all_reduce"), waiting(1, 31, "barrier")]
    hang = judge([Evidence(began_ns=0, silent_ns=9, looked_ns=9, limit_ns=1, ranks=ranks)])
    assert hang["diagnosis"] == UNDECIDED + (
        "Of those that wait, rank 0 called all_reduce at train.py:20 in step 40; "
        "rank 1 called barrier at train.py:31 in step 40."
    )
