"""The timeline of a made-up step whose every time is known."""

import re
from itertools import accumulate

import pytest
from playwright.sync_api import expect

from made_steps import US
from report.pages import content_of, report_of, waiting_for_the_gpu

STEP = 3206 * US


@pytest.fixture(scope="module")
def page_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timeline")
    return report_of(waiting_for_the_gpu(folder), folder)


@pytest.fixture
def report(show, page_file):
    report = show(page_file)
    report.go("Timeline")
    return report


def slices(timeline, title):
    """Name, start and end in microseconds, and whether it is critical."""
    step = timeline["steps"][0]
    starts = list(accumulate(step["start_after"]))
    (bounds,) = [track["bounds"] for track in step["tracks"] if track["title"].startswith(title)]
    return [
        (
            timeline["texts"][step["looks"][step["look"][each]][1]],
            starts[each] / US,
            (starts[each] + step["length"][each]) / US,
            bool(step["critical"][each]),
        )
        for each in range(bounds[0], bounds[-1])
    ]


def test_the_critical_path_goes_to_the_gpu_at_the_launch_and_returns_at_the_sync(page_file):
    timeline = content_of(page_file)["views"]["timeline"]
    assert slices(timeline, "Critical path, on the GPU") == [("gemm", 1105, 3105, True), ("reduce", 3105, 3205, True)]
    on_host = slices(timeline, "Critical path, on the host")
    assert sum(end - start for _, start, end, _ in on_host) == pytest.approx(1100 + 1, abs=2)
    critical = {name: is_critical for name, _, _, is_critical in slices(timeline, "Thread")}
    assert (critical["aten::mm"], critical["aten::sum"], critical["cudaDeviceSynchronize"]) == (True, False, False)


def test_the_wheel_zooms_at_the_pointer_and_a_drag_moves(report):
    assert report.timeline_range() == [0, STEP]
    box, mouse = report.page.locator("canvas").bounding_box(), report.page.mouse
    mouse.move(box["x"] + box["width"] / 4, box["y"] + 100)
    mouse.wheel(0, -1000)
    expect(report.page.locator("canvas")).not_to_have_attribute("data-from", "0")
    start, end = report.timeline_range()
    assert end - start < STEP / 2
    assert start + (end - start) / 4 == pytest.approx(STEP / 4, rel=0.01)
    mouse.down()
    mouse.move(box["x"], box["y"] + 100, steps=3)
    mouse.up()
    assert report.timeline_range()[0] == pytest.approx(start + (end - start) / 4, rel=0.01)


def test_keys_zoom_move_and_reset_and_a_resize_keeps_the_view(report):
    canvas = report.page.locator("canvas")
    canvas.press("w")
    assert report.timeline_range() == pytest.approx([STEP / 6, 5 * STEP / 6], abs=2)
    report.page.set_viewport_size({"width": 700, "height": 768})
    assert report.timeline_range() == pytest.approx([STEP / 6, 5 * STEP / 6], abs=2)
    canvas.press("d")
    canvas.press("d")
    assert report.timeline_range() == pytest.approx([STEP / 3, STEP], abs=2)
    canvas.press("0")
    assert report.timeline_range() == [0, STEP]


def test_a_kernel_leads_to_its_launch_and_back(report):
    canvas, status = report.page.locator("canvas"), report.inspector
    report.drawn()
    unlinked = canvas.screenshot()
    # The stream is the fifth track of one row each, under the ruler.
    canvas.click(position={"x": canvas.bounding_box()["width"] / 2, "y": 24 + 4 * 46 + 24 + 9})
    expect(status).to_contain_text(
        re.compile(r"gemm.*2\.00 ms.*1\.105 ms.*aten::mm.*Launched 7\.00 us earlier.*gemm<float>")
    )
    canvas.press("l")
    expect(status).to_contain_text(re.compile(r"^cudaLaunchKernel.*Launches1 on the GPU, for 2\.00 ms"))
    canvas.press("ArrowUp")
    expect(status).to_contain_text(re.compile(r"^aten::mm.*100 us.*1\.000 ms.*Launches1 on"))
    canvas.press("Escape")
    report.page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
    report.page.mouse.move(0, 0)
    report.drawn()
    assert canvas.screenshot() == unlinked
    report.page.get_by_label("All launches").check()
    report.drawn()
    assert canvas.screenshot() != unlinked


def test_search_counts_and_selects(report):
    search = report.page.get_by_role("searchbox")
    search.fill("aten::")
    expect(report.page.locator("output")).to_have_text("2 events")
    search.press("Enter")
    search.press("Enter")
    expect(report.page.locator(".readout")).to_contain_text("aten::sum")
    report.page.locator("canvas").press("f")
    assert report.timeline_range() == pytest.approx([700 * US, 1900 * US], abs=2)
    report.page.get_by_label("Only the critical path").check()
    expect(report.page.locator("output")).to_have_text("1 event")
    # The critical path's row repeats this kernel.
    search.fill("gemm")
    search.press("Enter")
    expect(report.inspector).to_contain_text("earlier bycudaLaunchKernel")
    expect(report.page.locator("output")).to_have_text("1 event")


@pytest.mark.slow
def test_the_slowest_step_of_a_run_has_its_python_though_no_window_saw_it(run, show):
    main = show(run.folder / "report.html").go("Timeline")
    main.get_by_role("button", name="slowest of the run").click()
    expect(main).to_contain_text("Step 20 took")
    main.get_by_role("searchbox").fill(f"program.py:{run.line('stall')}")
    main.get_by_role("searchbox").press("Enter")
    expect(main.locator(".readout")).to_contain_text(re.compile(r"^<module>\d{3} ms"))
