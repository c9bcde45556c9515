"""The figures that the page shows are those that the commands give, in the same words."""

import json
import random

import pytest
from playwright.sync_api import expect

import stepscope
from ranks.made_ranks import late_job
from reading.terminal import command
from report.pages import H200, content_of, report_of
from stepscope.contract.units import amount, duration, percent, size
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.page import PageContent, page
from stepscope.output.html.tables import table
from support import TRACES, needs_traces

WRITTEN = {
    "ns": duration,
    "bytes": size,
    "traffic": amount,
    "flops": amount,
    "flops/s": amount,
    "bytes/s": amount,
    "share": percent,
    "count": "{:,}".format,
}
FOLDERS = ("kineto", "nsys", "nvprof", "mxnet", "memory", "pairs", "other")
PUBLIC = sorted(str(each.relative_to(TRACES)) for folder in FOLDERS for each in TRACES.glob(f"{folder}/*"))
# Each table of the page, with the command that has its rows.
TABLES = [
    ("Operators", "By name", ["ops"]),
    ("Operators", "By input shapes", ["ops", "--by-shape"]),
    ("Kernels", "Kernels", ["kernels"]),
    ("Modules", "By class", ["modules", "--by", "class"]),
    ("Ranks", "Ranks", ["ranks"]),
    ("Memory", "Alive at the peak", ["memory"]),
]
_SHOWN = """table => [...table.querySelectorAll("tbody tr")].map(
    row => Object.fromEntries([...row.cells].map(cell => [cell.dataset.column, cell.textContent])))"""


def result_of(*arguments):
    return json.loads(command(*arguments, "--format", "json").out)


def test_units_are_written_as_the_commands_write_them_even_at_ties(show, tmp_path):
    draw = random.Random(0)
    edges = [0, 1, 999, 1005, 1125, 9995, 99950, 999499, 999500, 1023, 1024, 1152, 2**20 - 1, 1_105_000, 10**13]
    whole = edges + [draw.randrange(10 ** draw.randrange(1, 13)) // 5 * 5 for _ in range(600)]
    shares = [0.005, 0.0049, 0.125, 0.285, 0.995, 1.68] + [draw.randrange(1000) / 1000 for _ in whole]
    rows = [dict.fromkeys(WRITTEN, value) | {"share": share} for value, share in zip(whole, shares, strict=False)]
    view = {"lead": "", "notes": [], "tables": [table("T", rows, [ColumnSpec(u, u, u) for u in WRITTEN], len(rows))]}
    (tmp_path / "page.html").write_bytes(page(lambda _: PageContent("T", {"units": view}), "", str))
    shown = show(tmp_path / "page.html").page
    shown.get_by_role("button", name="Show all").click()
    expect(shown.locator("tbody tr")).to_have_count(len(rows))
    assert shown.locator("table").evaluate(_SHOWN) == [{u: WRITTEN[u](row[u]) for u in WRITTEN} for row in rows]


def assert_rows_agree(shown, rows, columns):
    """Return how many figures were compared."""
    figures = [column for column in columns if column["unit"] in WRITTEN and column["key"] in rows[0]]
    for cells, row in zip(shown, rows, strict=False):
        for key, unit in ((column["key"], column["unit"]) for column in figures):
            does_no_work = "short_name" in row and not (row["flops"] or row["bytes"])
            if not (does_no_work and cells[key] == "\N{EN DASH}"):
                expected = "\N{EN DASH}" if row[key] is None else WRITTEN[unit](row[key])
                assert cells[key] == expected, (key, cells)
    return len(shown) * len(figures)


def compare(show, source, folder):
    file = report_of(source, folder)
    report, views, summary = show(file), content_of(file)["views"], result_of("summary", source)
    assert file.stat().st_size < 8_000_000
    compared = 0
    if summary["step_ns"]:
        assert report.page.inner_text("#step-time") == duration(summary["step_ns"])
        phases = [duration(ns) for ns in summary["phases"].values() if ns]
        assert report.page.locator(".phase-figures b").all_inner_texts() == phases
    savings = [duration(each["saving_ns"]) for each in summary["findings"] if each["saving_ns"]]
    assert [
        text for text in report.page.locator(".finding .saving b").all_inner_texts() if "once" not in text
    ] == savings
    for title, key in (("Operators, by", "ops"), ("Kernels and copies", "kernels"), ("Lines of your code", "lines")):
        shown = report.page.get_by_label(title).locator(".entry > span:nth-child(2)").all_inner_texts()
        assert shown == [duration(row["amount_ns"]) for row in summary[key] if "steps" in views or "timeline" in views]
        compared += len(shown)
    for view, title, (name, *options) in TABLES:
        for held in (each for each in views.get(view.lower(), {}).get("tables", ()) if each["title"] == title):
            main = report.go(view)
            if len(views[view.lower()]["tables"]) > 1:
                main.get_by_role("group").get_by_role("button", name=title, exact=True).click()
            shown = main.get_by_role("region", name=title, exact=True).locator("table").evaluate(_SHOWN)
            compared += assert_rows_agree(shown, result_of(name, source, *options)["rows"], held["columns"])
    assert_sums_agree(content_of(file), stepscope.load(source))
    assert compared or not summary["ops"]


def assert_sums_agree(content, profile):
    """What the page adds up for a module or a line adds up, over all of them, to the commands' rows."""
    links, views = content["connections"], content["views"]
    if "operators" not in views or links["left_out"]:
        return
    sums = {}
    for row, code in enumerate(links["names"]["operator"]):
        totals = sums.setdefault(links["texts"][code], dict.fromkeys(("calls", "self_cpu_ns", "device_ns"), 0))
        for key in totals:
            totals[key] += links["amounts"][key][row]
    for row in (row for row in profile.ops().rows[:50] if row["name"] in sums):
        expected = {"calls": row["calls"], "self_cpu_ns": row["self_cpu_ns"], "device_ns": row["self_device_ns"] or 0}
        assert sums[row["name"]] == pytest.approx(expected, rel=1e-6), row["name"]
    held = {row[0] for each in views.get("kernels", {}).get("tables", ()) for row in each["rows"]}
    for tile in (each for each in views["overview"]["largest"] if each["kind"] == "kernel"):
        assert {row["name"] for row in tile["rows"]} <= held


@pytest.mark.slow
def test_the_figures_of_our_own_gpu_run(show, tmp_path):
    compare(show, H200, tmp_path)


@needs_traces
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", PUBLIC)
def test_the_figures_of_a_public_capture(show, tmp_path, name):
    compare(show, TRACES / name, tmp_path)


@needs_traces
@pytest.mark.slow
def test_unmatched_collectives_are_not_drawn_as_transfer(tmp_path):
    source = TRACES / "kineto" / "hta-sampled-2rank"
    bars = content_of(report_of(source, tmp_path))["views"]["ranks"]["bars"]
    for bar, row in zip(bars, stepscope.load(source).ranks().rows, strict=True):
        _, transfer, waiting, unmatched = bar["parts"]
        assert transfer <= row["transfer_ns"] and waiting <= row["wait_ns"] and unmatched > 0
        assert transfer + waiting + unmatched == row["exposed_ns"]


def test_where_all_collectives_match_none_is_unmatched(tmp_path):
    assert {row["unmatched_ns"] for row in stepscope.load(late_job(tmp_path / "job", 4, 2)).ranks().rows} == {0}


@needs_traces
@pytest.mark.slow
def test_a_kernels_loss_and_share_of_the_peak_are_of_the_time_that_stands_beside_them():
    rows = [row for row in stepscope.load(TRACES / "kineto" / "tl-h100-qwen.json.gz").kernels().rows if row["lost_ns"]]
    assert any(row["rated_ns"] < 0.8 * row["duration_ns"] for row in rows)
    for row in rows:
        assert row["lost_ns"] == pytest.approx(row["rated_ns"] * (1 - row["efficiency"]), abs=2)


@pytest.mark.slow
def test_a_dot_above_the_roof_says_how_far_above_it_is(tmp_path):
    roofline = content_of(report_of(H200, tmp_path, peak="fp32=1e12,bandwidth=1e11"))["views"]["roofline"]
    peaks = {roof["precision"]: roof["flops"] for roof in roofline["roofs"]}
    for dot in (dot for dot in roofline["points"] if dot["precision"] in peaks):
        roof = min(peaks[dot["precision"]], 1e11 * dot["intensity"])
        assert dot["of_roof"] == pytest.approx(dot["flops_per_second"] / roof, rel=1e-3)
    assert max(dot["of_roof"] or 0 for dot in roofline["points"]) > 1.5 and "of the GPU's time" in roofline["lead"]


def test_pointing_near_the_peak_of_memory_reads_the_peak(run, show):
    main = show(run.folder / "report.html").go("Memory")
    box = main.locator(".guide").bounding_box()
    main.page.mouse.move(box["x"] - 2, box["y"] + box["height"] / 2)
    expect(main.locator(".readout b")).to_contain_text(f"{size(run.profile.memory().peak_bytes)} at")
