"""Which differences between runs get a warning."""

import pytest

from stepscope.analyses.diff.comparability import RunSetup, differences

FACTS = {"device": "cpu", "processor": "Xeon", "threads": 4, "ranks": 1, "torch": "2.13", "recorder": "stepscope"}
FACTS |= {"kind": "train", "batch_size": 8}


def codes(before, after):
    return [warning["code"] for warning in differences(before, after)]


@pytest.mark.parametrize("key", FACTS)
def test_a_fact_counts_if_it_is_known_to_differ(key):
    usual, other, unknown = (RunSetup(FACTS | {key: value}, {}) for value in (FACTS[key], "other", None))
    assert codes([usual], [other]) == codes([usual, other], [usual]) == [f"different_{key}"]
    assert codes([usual], [unknown]) == []


def test_batches_of_varying_length_and_added_operators_are_comparable():
    before = RunSetup(FACTS, {"aten::linear": {"[[8, 30]]", "[[8, 31]]"}})
    after = RunSetup(FACTS, {"aten::clone": {"[[1]]"}, "aten::linear": {"[[8, 31]]", "[[8, 32]]"}})
    assert codes([before], [after]) == []
