"""What must hold of any capture: all commands quote one step time, and no table of a step's parts exceeds it."""

from statistics import fmean, median

import pytest

from stepscope.contract.errors import StepscopeError

_LISTS = (
    "ops",
    "kernels",
    "modules",
    "module_classes",
    "lines",
    "device_lines",
    "library_calls",
    "device_library_calls",
)
_ROUNDING_NS = 100


def assert_one_clock(profile):
    summary = profile.summary()
    for name in _LISTS:
        assert sum(row["share"] for row in summary[name]) <= 1 + 1e-9, name
    if not summary.step_ns:
        return
    steady = [row["duration_ns"] for row in profile.steps().rows if row["steady"] and row["kind"] == summary.kind]
    assert (summary.step_ns, summary.step_mean_ns) == pytest.approx((median(steady), fmean(steady)), abs=1)

    most = summary.step_mean_ns * (1 + 1e-4) + _ROUNDING_NS
    assert sum(summary.phases.values()) == pytest.approx(summary.step_mean_ns, abs=_ROUNDING_NS)
    assert sum((summary.device_phases or {}).values()) <= most
    for name in _LISTS:
        assert sum(row["amount_ns"] for row in summary[name]) <= most, name

    for device in summary.devices_per_step:
        assert device["busy_ns"] + device["idle_ns"] == pytest.approx(summary.step_mean_ns, abs=_ROUNDING_NS)

    per_step = {(row["file"], row["line"]): row["per_step_ns"] for row in profile.lines().rows}
    assert sum(per_step.values()) <= most + len(per_step)
    assert all(per_step[row["file"], row["line"]] == row["amount_ns"] for row in summary.lines)
    if summary.flops_per_step:
        assert summary.flops_per_step / summary.flops_per_second == pytest.approx(summary.step_mean_ns / 1e9)

    try:
        replayed = profile.whatif()
    except StepscopeError as error:
        assert "nothing to replay" in str(error)
    else:
        assert replayed.step_ns == summary.step_ns
