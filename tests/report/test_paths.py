"""Each path from a symptom to its source, by mouse and by keyboard, in Chromium and Firefox."""

import re

import pytest
from playwright.sync_api import expect

import stepscope
from report.pages import H200, MARKUP, Keyboard, Mouse, report_of, tuned, waiting_for_the_gpu
from stepscope.contract.units import duration, size
from support import TRACES, needs_traces

LAYER = "ByteModel.encoder.layers.1"
pytestmark = pytest.mark.parametrize(
    ("browser", "hand"),
    [
        ("chromium", Mouse),
        pytest.param("chromium", Keyboard, marks=pytest.mark.slow),
        pytest.param("firefox", Mouse, marks=pytest.mark.slow),
        pytest.param("firefox", Keyboard, marks=pytest.mark.slow),
    ],
    indirect=["browser"],
    scope="module",
)


@pytest.fixture(scope="module")
def gpu_page(tmp_path_factory):
    return report_of(H200, tmp_path_factory.mktemp("gpu"))


def test_a_module_leads_to_its_operators_kernels_and_line(show, hand, gpu_page):
    report = show(gpu_page)
    user, inspector = hand(report), report.inspector
    user.opens("Modules")
    user.picks_row(report.page.locator("tbody tr").filter(has=report.page.locator(f"a[href$='{LAYER}']")))
    expect(inspector.get_by_role("heading").first).to_have_text(f"Module {LAYER}")
    (row,) = (
        stepscope.load(H200)
        .sql(
            "SELECT count(*) AS calls, sum(self_device_ns) AS ns FROM events "
            "WHERE name = 'aten::mm' AND path LIKE 'encoder.layers.1.%'"
        )
        .rows
    )
    expect(inspector.get_by_label("Operators").locator("p").first).to_have_text(f"aten::mm{duration(row['ns'])}")
    expect(inspector.get_by_label("Kernels")).to_contain_text("reduce_kernel")
    expect(inspector.get_by_label("Lines")).to_contain_text("examples/train.py:43")

    user.follows(inspector.get_by_role("link", name="Operators", exact=True))
    main = report.at("Operators")
    expect(main.get_by_label("Filter")).to_be_in_viewport(ratio=1)
    expect(main.get_by_label("Module", exact=False).and_(main.locator("select"))).to_have_value(LAYER)
    first = [report.column(key)[0] for key in ("name", "calls", "self_device_ns")]
    assert first == ["aten::mm", str(row["calls"]), duration(row["ns"])]
    user.follows(main.get_by_role("button", name="Show everything"))
    expect(main.get_by_label("Filter")).to_have_count(0)


def test_a_line_leads_to_its_text_its_finding_and_its_memory(show, hand, run):
    report = show(run.folder / "report.html")
    user, inspector = hand(report), report.inspector
    user.picks_row(report.page.get_by_label("Lines of your code").locator(".entry", has_text=f":{run.line('wait')}"))
    expect(inspector.locator("mark")).to_contain_text("time.sleep(0.02")
    user.follows(inspector.get_by_role("link", name="Findings"))
    expect(report.page.locator(".finding mark")).to_have_attribute("data-line", str(run.line("wait")))

    user.opens("Modules")
    user.picks_row(report.page.locator("tbody tr").filter(has=report.page.locator("a[href$='Sequential.0']")))
    held = sum(row["bytes"] for row in run.profile.memory().rows if row["module"] == "0")
    expect(inspector).to_contain_text(f"it holds {size(held)}")
    user.follows(inspector.get_by_role("link", name="Memory"))
    expect(report.at("Memory").get_by_label("Filter")).to_contain_text("Sequential.0")
    assert set(report.column("owner")) == {"Sequential.0"}


def test_the_address_holds_search_sort_grouping_and_opened_rows(show, hand, gpu_page):
    report = show(gpu_page)
    user = hand(report)
    main = user.opens("Operators")
    user.types(main.get_by_role("searchbox"), "mm")
    user.follows(main.get_by_role("button", name="By input shapes"))
    expect(main.locator("th[data-column=shapes]")).to_be_visible()
    unsorted = report.column("calls")
    user.follows(main.get_by_role("button", name="Calls"))
    expect(main.locator("th[data-column=calls]")).to_have_attribute("aria-sort", "descending")
    assert all("mm" in name.lower() for name in report.column("name")) and report.column("calls") != unsorted
    report.assert_address_holds_the_view()
    report.back()
    expect(main.locator("td[data-column=calls]")).to_have_text(unsorted)
    expect(main.get_by_role("searchbox")).to_have_value("mm")

    main = user.opens("Modules")
    user.follows(main.get_by_role("button", name=f"Open {LAYER}", exact=True))
    expect(main.get_by_role("link", name="self_attn")).to_be_visible()
    report.assert_address_holds_the_view()


def test_the_address_holds_the_zoom_of_a_flame_graph_and_of_a_timeline(show, hand, gpu_page):
    report = show(gpu_page)
    user = hand(report)
    boxes = user.opens("Python").locator(".flame button")
    user.zooms_flame(boxes.filter(has_text=re.compile("^input ")))
    expect(boxes.filter(has_text=re.compile("^forward "))).to_have_count(0)
    report.assert_address_holds_the_view()

    main = user.opens("Timeline")
    user.chooses(main.get_by_label("Step", exact=True), "slowest recorded")
    user.zooms_timeline()
    user.types(main.get_by_role("searchbox"), "aten::mm\n")
    expect(report.inspector.get_by_role("heading")).to_have_text("aten::mm")
    zoomed = report.timeline_range()
    assert zoomed[0] > 0 and "zoom=" in report.address()
    report.assert_address_holds_the_view()
    assert report.timeline_range() == pytest.approx(zoomed, abs=2)


def test_a_kernel_leads_to_the_timeline_and_there_to_its_operator_module_and_line(show, hand, gpu_page):
    report = show(gpu_page)
    user, inspector = hand(report), report.inspector
    row = user.opens("Kernels").locator("tbody tr").first
    kernel, operator = report.column("label")[0], report.column("operators")[0]
    user.picks_row(row)
    user.follows(inspector.get_by_role("link", name="Timeline"))
    report.at("Timeline")
    expect(inspector.get_by_role("heading")).to_have_text(kernel)
    expect(report.page.locator(".readout")).to_contain_text(kernel)
    assert report.fact("Operator") == operator and report.fact("Line").startswith("examples/train.py:")
    module = report.fact("Module")
    user.follows(inspector.get_by_role("link", name=re.compile("^ByteModel")))
    expect(inspector.get_by_role("heading").first).to_have_text(f"Module {module}")
    report.page.keyboard.press("Escape")
    expect(inspector).to_have_count(0)


def test_a_gap_has_its_length_and_its_cause(show, hand, tmp_path):
    """The GPU idles from 3,205 us of one step until 1,105 us of the next. The host had waited for longer in a sync."""
    report = show(report_of(waiting_for_the_gpu(tmp_path), tmp_path))
    user = hand(report)
    main = user.opens("Timeline")
    user.points_at_gap()
    expect(main.locator(".readout")).to_contain_text(re.compile(r"^idle1\.11 ms.*had waited in a sync.*input"))
    user.picks_row(main.get_by_label("Longest gaps").locator("tbody tr").first)
    expect(report.inspector).to_contain_text("Cause of 7.00 usthe next work was launched")
    assert (report.fact("Length"), report.fact("Ended by")) == ("1.11 ms", "gemm")


@needs_traces
@pytest.mark.slow
def test_the_longest_gap_of_a_public_trace_is_on_the_page(show, hand, tmp_path):
    report = show(report_of(TRACES / "kineto" / "tb-resnet50-2021-06-workers0", tmp_path))
    user = hand(report)
    main = user.opens("Timeline")
    user.picks_row(main.get_by_label("Longest gaps").locator("tbody tr").first)
    expect(main).to_contain_text("Step 9 took")
    expect(main.locator("canvas")).to_be_in_viewport(ratio=0.5)
    assert (report.fact("Length"), report.fact("Phase")) == ("62.3 ms", "input")
    assert "DataLoader" in report.fact("The host's operator")


def test_the_slowest_step_is_named_compared_and_on_the_timeline(show, hand, run):
    report = show(run.folder / "report.html")
    user, inspector = hand(report), report.inspector
    main = user.opens("Steps")
    expect(main).to_contain_text(re.compile(r"The slowest steady step is step 20\..*grew most is other"))
    user.picks_bar(main.get_by_role("application"), 20, 30)
    expect(inspector.get_by_label("Against a usual step")).to_contain_text(re.compile(r"other \+\d{3} ms"))
    report.assert_address_holds_the_view()
    report.page.keyboard.press("Escape")
    user.picks_row(main.get_by_label("Stalls", exact=True).locator("tbody tr").first)
    assert report.fact("Line").endswith(f"program.py:{run.line('stall')}")
    user.follows(inspector.get_by_role("link", name="Timeline"))
    expect(report.at("Timeline")).to_contain_text("Step 20 took")


@pytest.mark.slow
def test_a_finding_leads_to_its_trial_and_the_patch(show, hand, tmp_path):
    report = show(report_of(tuned(H200, tmp_path), tmp_path))
    user = hand(report)
    user.follows(report.page.get_by_role("link", name="What was tried here"))
    main = report.at("Trials")
    expect(main.locator("ins")).to_have_text(f"+{MARKUP}")
    user.picks_row(main.locator("tbody tr"))
    expect(report.inspector.get_by_role("link", name="Findings")).to_be_visible()


@pytest.mark.slow
def test_a_kernel_of_a_narrowed_table_keeps_to_its_module(show, hand, gpu_page):
    report = show(gpu_page)
    report.page.evaluate(f"location.hash = '/kernels?in=module:{LAYER}'")
    user, main = hand(report), report.at("Kernels")
    user.picks_row(main.locator("tbody tr").first)
    expect(report.inspector).to_contain_text("its part within the module")
    assert (report.fact("Time"), report.fact("Calls")) == (report.column("duration_ns")[0], report.column("calls")[0])
    user.follows(report.inspector.get_by_role("link", name="Timeline"))
    report.at("Timeline")
    assert report.fact("Module").startswith(LAYER)


@pytest.mark.slow
def test_back_returns_to_the_selected_row_and_undoes_one_action(show, hand, gpu_page):
    report = show(gpu_page)
    user = hand(report)
    row = user.opens("Operators").locator("tbody tr").nth(35)
    user.picks_row(row)
    user.follows(report.inspector.get_by_role("link", name="Timeline"))
    main = report.at("Timeline")
    user.types(main.get_by_role("searchbox"), "aten")
    main.locator("canvas").press("0")
    report.back()
    expect(main.get_by_role("searchbox")).to_have_value("aten")
    assert report.timeline_range()[0] > 0
    assert "zoom=" in main.get_by_label("Longest gaps").locator("a.thing").first.get_attribute("href")
    report.back(), report.back()
    report.at("Operators")
    report.drawn()
    box = row.bounding_box()
    assert 0 < box["y"] < report.inspector.bounding_box()["y"] - box["height"] + 1
