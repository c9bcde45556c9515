"""What holds for the findings of any capture."""

import re

from stepscope.analyses.common.scope import main_scope
from stepscope.diagnose.replay.graph import load_graph
from stepscope.diagnose.whatif.selectors import beyond_the_median, parse_selector

ROUNDING = 1.001
EXPONENT_OR_ZERO = re.compile(r"e\+0|\b(takes?|for|in|spends|another) 0(?!\.\d)\b")


def check_promises(profile, step_ns=None, **options):
    """Returns the findings. `step_ns` is the pace of the job, where the test knows it."""
    summary = profile.summary(**options)
    if not summary.findings:
        return []
    for each in summary.findings:
        assert 0 <= each["saving_low_ns"] <= each["saving_ns"] <= each["saving_high_ns"]
        assert 0 <= each["one_off_low_ns"] <= each["one_off_ns"] <= each["one_off_high_ns"]
        assert each["saving_low_ns"] + each["one_off_low_ns"] < each["saving_high_ns"] + each["one_off_high_ns"]
        assert each["basis"] == "estimated"
        assert 0 < each["share"] <= 1 and each["saving_ns"] + each["one_off_ns"] > 0
        assert not EXPONENT_OR_ZERO.search(" ".join(each["evidence"]))
    step_ns = step_ns or summary.findings_basis["step_ns"]
    assert sum(each["saving_high_ns"] for each in summary.findings) <= step_ns * ROUNDING
    for place in places(summary.findings):
        result = profile.whatif(remove=f"line={place}")
        assert result.basis == "estimated"
        assert 0 <= result.predicted_ns <= result.replay_ns * ROUNDING, place
    return summary.findings


def places(findings):
    sites = [site for each in findings for site in (each, *each["lines"])]
    return sorted({f"{site['file']}:{site['line']}" for site in sites if site["file"]})


def occasional_ns(profile, place):
    database = profile._loaded.database()
    graph = load_graph(database, main_scope(database), database.rows("FROM processes")[0], 100_000)
    saving_ns, warnings = beyond_the_median(
        database, graph, [parse_selector(f"line={place}", False)], profile.summary().step_ns
    )
    assert [each["code"] for each in warnings] == ["occasional_line"]
    return saving_ns
