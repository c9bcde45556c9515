"""The page can be read: nothing is cut or hidden, wide or narrow, and it passes axe's checks of accessibility."""

import pytest
from playwright.sync_api import expect

from made_steps import profile_of
from report.pages import H200, in_both_browsers, report_of, tuned
from support import ROOT

AXE = ROOT / "web" / "node_modules" / "axe-core" / "axe.min.js"
_CUT = """cells => cells.flatMap(cell => [cell, ...cell.querySelectorAll("*:not(.folder, bdi)")])
    .filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth).map(each => each.textContent)"""


@pytest.fixture(scope="module")
def gpu_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    return report_of(tuned(H200, folder), folder)


def violations(report):
    found = report.page.evaluate("axe.run({resultTypes: ['violations']}).then(result => result.violations)")
    return [(each["id"], each["nodes"][0]["html"][:200], each["nodes"][0]["failureSummary"]) for each in found]


@pytest.mark.skipif(not AXE.exists(), reason="needs `make install`")
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (390, "dark"), (1280, "dark")])
@in_both_browsers
def test_every_view_passes_axe_with_and_without_a_selection(show, gpu_page, width, theme):
    report = show(gpu_page, width)
    report.page.evaluate(AXE.read_text() + ";0")
    if theme == "dark":
        report.page.get_by_role("button", name="Dark").click()
    for view in report.views:
        main = report.go(view)
        report.drawn()
        if (links := main.locator("a[href*='select=']")).count():
            links.first.click()
            expect(report.inspector).to_be_visible()
        assert violations(report) == [], view


@pytest.mark.parametrize("width", [1280, pytest.param(390, marks=pytest.mark.slow)])
def test_no_name_or_shape_is_cut_and_names_stay_in_view(show, gpu_page, width):
    report = show(gpu_page, width)
    main = report.go("Operators")
    for group in ("By name", "By input shapes", "By line"):
        main.get_by_role("button", name=group).click()
        assert main.locator("td").evaluate_all(_CUT) == []
    scroller = main.locator(".scrolls")
    scroller.evaluate("card => card.scrollTo(10000, 300)")
    main.get_by_role("button", name="Own CPU").dispatch_event("click")
    expect(scroller).to_have_js_property("scrollTop", 0)
    expect(main.locator("td[data-column=name] a").first).to_be_in_viewport(ratio=0.99)


@pytest.mark.slow
@in_both_browsers
def test_the_theme_outlasts_a_reload_and_each_view_has_its_title(show, gpu_page):
    report = show(gpu_page)
    report.page.get_by_role("button", name="Dark").click()
    report.go("Kernels")
    report.reload()
    expect(report.page.get_by_role("button", name="Light")).to_be_visible()
    assert report.page.title() == "Kernels - tuned - stepscope"


@pytest.mark.slow
def test_the_slowest_of_1500_steps_is_drawn_on_a_phone(show, tmp_path):
    lengths = iter([2500 if number == 777 else 1000 for number in range(1500)])
    profile = profile_of(tmp_path, lambda timeline: timeline.host(next(lengths), "aten::mm"), 1500)
    main = show(report_of(profile, tmp_path), 390).go("Steps")
    expect(main).to_contain_text("The slowest steady step is step 777")
    stems = main.locator(".slowest").evaluate_all(
        "stems => stems.map(stem => [stem.getBBox().height, parseFloat(getComputedStyle(stem).strokeWidth)])"
    )
    height, width = max(stems)
    assert stems.index([height, width]) == 777 // 4 and height > 100 and width >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "address",
    ["timeline?step=99&zoom=9-1&select=event:5/x", "operators?in=nonsense&sort=-none&open=a", "%zz?select=step:x",
     "memory?moment=length", "roofline?dot=-3&in=class:None", "python?zoom=1e9&select=line:<img src=x>"],
)  # fmt: skip
def test_a_damaged_address_still_shows_a_view(show, gpu_page, address):
    report = show(gpu_page)
    report.page.evaluate("address => { location.hash = address; }", address)
    report.drawn()
    text = report.page.inner_text("#page")
    assert len(text) > 500 and "NaN" not in text and "undefined" not in text and not report.page.locator("img").count()
