"""Each view in Chromium, on a run of our own and on real GPU captures."""

import re

import pytest
from playwright.sync_api import expect

import stepscope
from made_long_logs import LongLog
from programs import MS
from ranks.made_ranks import late_job
from reading.terminal import command
from report.pages import H200, MARKUP, content_of, nanoseconds, report_of
from support import TRACES, needs_traces
from watching.test_machine import job_with

ALL = ["Overview", "Steps", "Timeline", "Modules", "Operators", "Kernels", "Python", "Roofline", "Memory"]
DRAWN = {
    "Overview": ".card",
    "Steps": ".step-bar",
    "Timeline": "canvas[data-to]",
    "Python": ".flame button, tbody tr",
    "Ranks": ".rank-bar",
    "Roofline": ".dot",
    "Memory": ".chart",
    **dict.fromkeys(("Modules", "Operators", "Kernels"), "tbody tr"),
}


def visit_every_view(report, width):
    for view in report.views:
        main = report.go(view)
        expect(main.locator(DRAWN[view]).first).to_be_visible()
        assert not re.search(r"NaN|undefined|Infinity|>null|None", main.inner_html()), view
        assert report.page.evaluate("document.documentElement.scrollWidth") <= width, view
        for chart in main.locator(".chart").all():
            assert all(chart.locator(".axis-title").all_text_contents()), view


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("width", "scheme"), [(1366, "light"), (375, "dark")])
def test_a_cpu_run_has_every_view_but_kernels(run, show, width, scheme):
    report = show(run.folder / "report.html", width, color_scheme=scheme)
    assert report.views == [view for view in ALL if view != "Kernels"]
    visit_every_view(report, width)


@pytest.mark.slow
def test_a_gpu_run_has_every_view(show, tmp_path):
    report = show(report_of(H200, tmp_path))
    assert report.views == ALL
    visit_every_view(report, 1366)


@needs_traces
@pytest.mark.parametrize(
    ("name", "lacks"),
    [
        ("kineto/tl-h100-bert.json.gz", ""),
        ("kineto/tb-resnet50-2021-06-workers0", "Modules"),
        ("kineto/hta-sampled-2rank", "Modules Python Memory"),
        ("kineto/hta-non-gpu.json.gz", "Modules Kernels Python Memory"),
        ("nsys/cs336-zx-nvtx.sqlite", "Modules Python Roofline Memory"),
        ("memory/cs336-wedson-train.pickle", "Steps Timeline Modules Operators Kernels Python Roofline"),
    ],
)
@pytest.mark.slow(keep=1)
def test_public_captures_have_the_views_that_their_data_allows(show, tmp_path, name, lacks):
    report = show(report_of(TRACES / name, tmp_path), 375)
    assert ("Ranks" in report.views) == name.endswith("rank")
    assert [view for view in report.views if view != "Ranks"] == [view for view in ALL if view not in lacks.split()]
    if name.startswith("kineto") and lacks:
        expect(report.page.get_by_label("Not recorded")).to_contain_text("Record it with with_stack=True")
    visit_every_view(report, 375)


@pytest.mark.slow
def test_the_ranks_view_marks_the_straggler_and_splits_each_step(show, tmp_path):
    report = show(report_of(late_job(tmp_path / "job", 4, 2), tmp_path))
    expect(report.page.locator(".finding").first).to_contain_text("The other ranks wait for rank 2")
    main = report.go("Ranks")
    expect(main.locator("h2").first).to_contain_text("Rank 2 is the straggler: 10.0 ms late")
    assert [bar.locator(".marked").count() for bar in main.locator(".rank-bar").all()] == [0, 0, 1, 0]
    assert [nanoseconds(text) for text in report.column("wait_ns")] == [10 * MS, 10 * MS, 0, 10 * MS]
    main.locator(".chart").press("Home")
    expect(main).to_contain_text("waiting for other ranks 10.0 ms")


@needs_traces
@pytest.mark.slow
def test_the_median_among_one_ranks_steps_is_that_ranks(tmp_path):
    steps = content_of(report_of(TRACES / "kineto" / "param-dlrm-8rank", tmp_path))["views"]["steps"]
    assert [bar["slowest_ns"] for bar in steps["bars"]] == [steps["median_ns"]]


def test_the_first_screen_says_what_to_fix_and_shows_the_line_as_text(run, show):
    page, summary = show(run.folder / "report.html").page, run.profile.summary()
    finding, top = page.locator(".finding").first, summary.findings[0]
    assert nanoseconds(page.locator("#step-time").inner_text()) == pytest.approx(summary.step_ns, rel=0.006)
    assert nanoseconds(finding.locator(".saving b").inner_text()) == pytest.approx(top["saving_ns"], rel=0.006)
    expect(finding).to_contain_text(top["fix"])
    expect(page.locator(".trouble")).to_contain_text("did not end normally (exit status 3)")
    marked = finding.locator("mark")
    assert marked.get_attribute("data-line") == str(top["line"])
    assert marked.inner_text().strip() == f'time.sleep(0.02 * bool("{MARKUP}"))  # ...'
    assert MARKUP in finding.inner_text() and page.locator("img").count() == 0
    for part in (page.locator(".phase-bar"), finding.locator(".fix"), marked):
        expect(part).to_be_in_viewport(ratio=0.99)


@pytest.mark.slow
def test_a_finding_links_to_its_evidence(show, tmp_path):
    report = show(report_of(H200, tmp_path))
    report.page.get_by_role("link", name="This line in the flame graph").click()
    lit = report.at("Python").locator(".flame button:not(.faded)").all_inner_texts()
    assert lit and all(text.endswith("train.py:26") for text in lit)

    report.back()
    report.page.get_by_role("link", name="The operators of this line").click()
    main = report.at("Operators")
    expect(main.get_by_label("Filter")).to_contain_text("examples/train.py:43")
    assert "aten::addmm" in report.column("name") and not any("foreach" in name for name in report.column("name"))

    report.go("Overview").get_by_role("link", name="This line on the timeline").last.click()
    expect(report.at("Timeline").locator("output")).to_have_text(re.compile(r"^[1-9][\d,]* event"))


@pytest.mark.slow
def test_steps_mark_the_windows_and_list_the_stalls_of_the_summary(run, show):
    report = show(run.folder / "report.html")
    main = report.go("Steps")
    bars = main.locator(".step-bar")
    expect(bars).to_have_count(30)
    shaded = [bars.nth(step).locator(".window, .warmup").count() for step in (5, 6, 7, 25)]
    assert shaded == [1, 1, 1, 0] and main.locator(".window").count() == sum(
        step["recorded"] > 0 and not step["warmup"] for step in run.steps
    )
    assert bars.nth(20).locator(".marked").count() == 1
    stalled = main.get_by_label("Stalls", exact=True).locator("td[data-column=step]").all_inner_texts()
    assert sorted(map(int, stalled)) == [stall["step"] for stall in run.profile.summary().stalls]
    row = report.column("step").index("20")
    assert "sleep" in report.column("cause")[row]
    assert nanoseconds(report.column("duration_ns")[row]) >= 420 * MS
    assert report.column("place")[row].endswith(f"program.py:{run.line('stall')}")
    main.get_by_role("application").press("End")
    expect(main.get_by_role("status")).to_contain_text("Step 29: ")


@pytest.mark.slow
def test_tables_sort_by_value_and_search_full_names(show, tmp_path):
    profile = stepscope.load(H200)
    report = show(report_of(profile, tmp_path))
    main = report.go("Operators")
    calls = sorted(row["calls"] for row in profile.ops().rows)
    for expected in (calls[::-1], calls):
        main.get_by_role("button", name="Calls").press("Enter")
        expect(main.locator("td[data-column=calls]")).to_have_text([f"{count:,}" for count in expected[:50]])

    main = report.go("Kernels")
    main.get_by_role("searchbox").fill("SQRT<FLOAT")
    (name,) = [row["name"] for row in profile.kernels().rows if "sqrt<float" in row["name"].lower()]
    expect(main.locator("tbody tr")).to_have_count(1)
    main.get_by_role("button", name="Open").click()
    expect(main.locator(".details")).to_contain_text(name)


def test_the_module_tree_opens_and_holds_flops_and_memory(run, show):
    report = show(run.folder / "report.html")
    main = report.go("Modules")
    rows = dict(zip(report.column("name"), report.column("flops"), strict=True))
    assert sorted(rows) == ["0", "1", "2", "Sequential"]
    # Three steps of three 8 x 16 x 4 products, and a bias added and summed: 3 x (3 x 1,024 + 64) = 9,408.
    assert float(rows["2"].removesuffix(" k")) == pytest.approx(9.4, abs=0.2)
    assert {"self_ns", "forward_ns", "backward_ns", "at_peak_bytes"} <= {
        each.get_attribute("data-column") for each in main.locator("th").all()
    }
    main.get_by_role("button", name="Open Sequential", exact=True).press("Space")
    expect(main.locator("tbody tr")).to_have_count(1)


@pytest.mark.slow
def test_a_module_is_found_by_its_path_even_inside_one_that_was_closed(show, tmp_path):
    report = show(report_of(H200, tmp_path))
    main = report.go("Modules")
    main.get_by_role("button", name="Open ByteModel.encoder", exact=True).click()
    main.get_by_role("searchbox").fill("ByteModel.encoder.layers.3.norm1")
    expect(main.locator("td[data-column=name]")).to_have_text(["ByteModel", "encoder", "layers", "3", "norm1"])


@pytest.mark.slow
def test_the_roofline_can_be_narrowed_to_a_line(show, tmp_path):
    report = show(report_of(H200, tmp_path))
    report.page.evaluate("location.hash = 'roofline?in=line:examples/train.py:44'")
    dots = report.at("Roofline").locator(".dot")
    assert set(report.column("place")) == {"examples/train.py:44"}
    assert len(report.column("place")) == dots.and_(report.page.locator(":not(.faded)")).count() < dots.count()


@pytest.mark.slow
def test_the_flame_graph_is_to_scale_and_zooms_by_keyboard(show, tmp_path):
    phases = stepscope.load(H200).summary().phases
    report = show(report_of(H200, tmp_path))
    boxes = report.go("Python").locator(".flame button")
    whole, waiting = boxes.first.bounding_box()["width"], boxes.filter(has_text=re.compile("^input "))
    # Samples follow the host's clock and the summary the GPU's, which differ by a little.
    assert waiting.bounding_box()["width"] / whole == pytest.approx(phases["input_ns"] / sum(phases.values()), abs=0.02)
    boxes.first.press("ArrowDown")
    expect(waiting).to_be_focused()
    report.page.keyboard.press("Enter")
    expect(boxes.filter(has_text=re.compile("^forward "))).to_have_count(0)
    assert waiting.bounding_box()["width"] == pytest.approx(whole, abs=1)


@pytest.mark.slow
def test_roofline_dots_lie_where_the_axes_say(show, tmp_path):
    main = show(report_of(H200, tmp_path)).go("Roofline")
    expect(main.locator(".chart")).to_contain_text("fp32, 67.0 TFLOP/s")
    main.locator(".chart").press("Home")
    expect(main.get_by_role("status")).to_contain_text(re.compile(r"attention_backward.* at 1\.21 TFLOP/s"))

    def height(element):
        box = element.bounding_box()
        return box["y"] + box["height"] / 2

    one, ten = (height(main.locator(".chart").get_by_text(text, exact=True)) for text in ("1 T", "10 T"))
    assert 10 ** ((height(main.locator(".cursor")) - one) / (ten - one)) == pytest.approx(1.21, rel=0.1)


def test_memory_shows_the_peak_and_its_owners(run, show):
    report, memory = show(run.folder / "report.html"), run.profile.memory()
    main = report.go("Memory")
    expect(main.locator(".chart").first).to_contain_text(f"peak {memory.peak_bytes / 1024:.2f} KiB")
    assert report.column("category") == [row["category"] for row in memory.rows][:15]


@pytest.mark.slow
def test_a_phase_has_one_colour_in_every_view_and_both_themes(show, tmp_path):
    report = show(report_of(H200, tmp_path))

    def style(view, selector, name):
        return report.go(view).locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")

    def colours():
        found = {
            style("Overview", ".phase-bar div", "backgroundColor"),
            style("Steps", ".step-bar path[opacity]", "fill"),
            style("Python", ".flame button:nth-child(2)", "backgroundColor"),
        }
        canvas = report.go("Timeline").locator("canvas[data-to]")
        pixel = canvas.evaluate("canvas => [...canvas.getContext('2d').getImageData(300, 50, 1, 1).data]")
        return found | {f"rgb({pixel[0]}, {pixel[1]}, {pixel[2]})"}, style("Overview", ".card", "backgroundColor")

    light, white = colours()
    report.page.get_by_role("button", name="Dark").click()
    dark, black = colours()
    assert len(light) == 1 and light == dark and white != black


@needs_traces
@pytest.mark.slow
def test_warnings_stand_beside_what_they_affect(show, tmp_path):
    page = show(report_of(TRACES / "awkward" / "cut.json", tmp_path)).page
    (cut,) = [
        each
        for each in stepscope.load(TRACES / "awkward" / "cut.json").sql("SELECT 1").warnings
        if each["code"] == "truncated"
    ]
    expect(page.get_by_label("Step time")).to_contain_text(cut["message"])

    page = show(report_of(H200, tmp_path)).page
    expect(page.get_by_label("(MFU)")).to_contain_text("FLOPs are unknown for 7%")
    expect(page.get_by_label("Step time")).not_to_contain_text("FLOPs")


@needs_traces
def test_labels_stay_text(show, tmp_path):
    main = show(report_of(TRACES / "awkward" / "markup-labels.json", tmp_path)).go("Operators")
    expect(main.get_by_text("</script><b>x</b> &amp; <!--", exact=True)).to_be_visible()


def test_without_scripts_the_page_still_gives_the_summary(run, show):
    page = show(run.folder / "report.html", java_script_enabled=False).page
    assert "30 training steps" in page.inner_text("main")
    assert run.profile.summary().findings[0]["fix"] in page.inner_text("main")


@needs_traces
@pytest.mark.parametrize("width", [1366, 375])
@pytest.mark.slow
def test_the_page_of_a_diff(show, tmp_path, width):
    sides = [TRACES / "kineto" / f"tb-resnet50-2021-06-workers{count}" for count in (4, 0)]
    status, out, _ = command("diff", *sides, "--fail-above", "1%", "--limit", 1, "--report", tmp_path / "diff.html")
    assert status == 1
    report = show(tmp_path / "diff.html", width)
    verdict = report.page.get_by_label("Verdict")
    assert verdict.locator("h2").inner_text() == out.splitlines()[0]
    expect(verdict).to_contain_text("Gate failed")
    before, after = (bar.bounding_box()["width"] for bar in report.page.locator(".phase-bar").all())
    result = stepscope.diff(*sides)
    assert before / after == pytest.approx(result.before["step_mean_ns"] / result.after["step_mean_ns"], rel=0.01)
    assert report.column("label")[:2] == [row["name"] for row in result.phases[:2]]
    expect(report.page.get_by_label("Findings after").locator("[data-kind=input_wait]")).to_be_visible()
    assert report.page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_machines_counters_stand_beside_the_steps(show, tmp_path):
    report = show(report_of(job_with(tmp_path / "run", {"gpu_heat_limited": 1, "gpu_mhz": 1200}), tmp_path))
    main = report.go("Steps")
    strips = main.get_by_label("The machine beside these steps").get_by_role("img")
    expect(strips.filter(has_text="Throttled for heat")).to_have_text("Throttled for heat: up to 100%")
    assert strips.filter(has_text="Swapped in").count() == 0
    main.get_by_role("application", name="Step times").hover()  # the middle of the run
    expect(strips.filter(has_text="GPU clock")).to_have_text("GPU clock: 1,200 MHz")
    main.get_by_role("application", name="Step times").click()
    expect(report.inspector).to_contain_text("GPU clock 1,200 MHz")


@needs_traces
@pytest.mark.slow
@pytest.mark.parametrize("name", ["tl-h100-qwen.json.gz", "tl-vllm-decode-fullgraph.json.gz"])
def test_every_row_of_the_overview_leads_somewhere(show, tmp_path, name):
    report = show(report_of(TRACES / "kineto" / name, tmp_path))
    links = report.page.locator(".entry a").all()
    assert len(links) > 15
    for link in links:
        link.dispatch_event("click")
        report.drawn()
        assert "See it in" in report.inspector.inner_text(), link.inner_text()


@pytest.mark.slow
def test_another_ranks_stall_is_not_held_against_this_ranks_steps(show, tmp_path):
    for rank in range(2):
        log = LongLog(tmp_path / "run", rank=rank, world_size=2)
        log.add([20 * MS] * 200 + [(400 if rank else 20) * MS] + [20 * MS] * 200, lead_ns=0 if rank else 7 * MS)
        log.end()
    for rank in range(2):
        profile = stepscope.load(tmp_path / "run")
        file = report_of(profile, tmp_path, **({"rank": 1} if rank else {}))
        report = show(file)
        report.go("Steps").get_by_label("Stalls", exact=True).locator("tbody a").first.click()
        is_own = content_of(file)["views"]["steps"]["rank"] == 1
        assert is_own == bool(rank)
        expect(report.inspector).to_contain_text("A mean step" if is_own else "This stall is rank 1's")
