"""Only training steps are compared, so a change in evaluation is pointed out."""

import stepscope
from made_logs import Part, run_of, step
from stepscope.contract.layout import Call

EVALUATION = [[Part(Call.FORWARD, "linear", 20, 1, mode=0)]]


def test_more_evaluation_comes_before_the_verdict(tmp_path):
    seldom, again, often = (
        run_of(tmp_path / name, ([step(40)] * 10 + EVALUATION * batches) * 3)
        for name, batches in (("a", 2), ("b", 2), ("c", 20))
    )
    text = " ".join(str(stepscope.diff(seldom, often)).split())
    assert text.startswith("Caution: Only training steps") and "4.00 ms before and 40.0 ms after" in text
    assert str(stepscope.diff(seldom, again)).startswith("No change")
