"""However large the capture, the page keeps to its budget and says what it left out."""

import pytest
from playwright.sync_api import expect

from made_steps import US, profile_of
from reading import made_traces as made
from report.pages import content_of, report_of

EIGHT_MB = 8_000_000


@pytest.mark.slow
def test_a_crowded_step_keeps_its_longest_events_and_the_time_of_the_rest(show, tmp_path):
    def step(timeline):
        for number in range(25_000):
            timeline.launch("aten::relu", 10, 1 + number % 2)
        timeline.launch("aten::mm", 10, 5000, "large")

    file = report_of(profile_of(tmp_path, step, steps=1), tmp_path)
    (shown,) = content_of(file)["views"]["timeline"]["steps"]
    (stream,) = [track for track in shown["tracks"] if track["kind"] == "stream"]
    kept = shown["length"][stream["bounds"][0] : stream["bounds"][-1]]
    summed = sum(stream["density"]) * shown["span_ns"] / len(stream["density"])
    assert max(kept) == 5000 * US and len(kept) < 25_000
    assert sum(kept) + summed == pytest.approx((37_500 + 5000) * US, rel=0.02)
    # 25,001 each of operators, launches and kernels, and the step's own range and its phases.
    assert shown["left_out"] == pytest.approx(3 * 25_001 + 1 - 40_000, abs=3)
    notice = show(file).go("Timeline").locator(".reduction")
    expect(notice).to_contain_text(f"{shown['left_out']:,} events are left out")
    expect(notice).to_contain_text("stepscope export")


@pytest.mark.slow
def test_many_steps_are_averaged_and_a_slow_one_still_shows(show, tmp_path):
    lengths = iter([{7777: 90_000, 5555: 9000}.get(number, 1000) for number in range(10_000)])
    file = report_of(profile_of(tmp_path, lambda timeline: timeline.host(next(lengths), "aten::mm"), 10_000), tmp_path)
    assert file.stat().st_size < 300_000
    report = show(file)
    main = report.go("Steps")
    expect(main).to_contain_text("10,000 steps do not fit, so each bar is the mean of 25")
    expect(main.locator("circle.marked")).to_have_count(1)
    assert (report.column("step")[:3], report.column("ratio")[0]) == (
        ["7,777", "7,777", "5,555"],
        "90.0\N{MULTIPLICATION SIGN}",
    )
    expect(report.go("Timeline").get_by_label("Step", exact=True)).to_contain_text("Step 7,777: slowest")


@pytest.mark.slow
def test_thousands_of_long_names_stay_under_the_limit(tmp_path):
    events = [made.op(f"{number}{'<' * 1500}", 10 * number, 1 + number % 7) for number in range(3000)]
    file = report_of(made.load(tmp_path, events), tmp_path)
    assert file.stat().st_size < EIGHT_MB
    table = content_of(file)["views"]["operators"]["tables"][0]
    assert table["total"] == 3000 and 50 < len(table["rows"]) < 1500
