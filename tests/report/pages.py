"""A report in a browser, and the captures that the tests make reports of."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

import stepscope
from made_steps import profile_of
from stepscope.analyses.tuning import no_tuning, write_tuning
from support import ROOT

H200 = ROOT / "tests" / "fixtures" / "demo-on-h200"
in_both_browsers = pytest.mark.parametrize("browser", ["firefox", "chromium"], indirect=True)
MARKUP = "</script><img src=x onerror=alert(1)><!--"
PROGRAM = f"""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (batch,) in enumerate(batches(30)):
        with torch.profiler.record_function("train/forward"):
            loss = model(batch).sum()
        loss.backward()
        time.sleep(0.02 * bool("{MARKUP}"))  # wait
        if step == 20:
            time.sleep(0.4)  # stall
        optimizer.step()
    sys.exit(3)
"""
_UNITS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9, "": 0}


class Report:
    def __init__(self, page, file):
        self.page, self.complaints, address = page, [], file.resolve().as_uri()
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("dialog", lambda dialog: (self.complaints.append(dialog.message), dialog.dismiss()))
        page.on(
            "request", lambda request: request.url.partition("#")[0] == address or self.complaints.append(request.url)
        )
        page.goto(address)
        self.inspector = page.get_by_role("complementary", name="Selection")

    @property
    def views(self):
        return self.page.locator("nav a").all_inner_texts()

    def go(self, view):
        self.page.locator("nav").get_by_text(view, exact=True).click()
        return self.at(view)

    def at(self, view):
        main = self.page.get_by_role("main", name=view)
        expect(main).to_be_visible()
        return main

    def column(self, key):
        return [text.strip() for text in self.page.locator(f"td[data-column={key}]").all_text_contents()]

    def fact(self, title):
        """What the inspector says under a title."""
        return self.inspector.locator(f'dt:text-is("{title}") + dd').text_content()

    def timeline_range(self):
        self.drawn()
        return [int(self.page.locator("canvas").get_attribute(f"data-{edge}")) for edge in ("from", "to")]

    def address(self):
        """Waits until the page has written its address, which it does only a few times a second."""
        return self.page.evaluate("new Promise(done => setTimeout(() => done(location.hash), 400))")

    def back(self):
        self.page.evaluate("new Promise(done => { onpopstate = () => done(); history.back(); })")

    def reload(self):
        self.page.reload()
        self.page.locator("main[data-view]").wait_for()

    def assert_address_holds_the_view(self):
        """The page is the same after going elsewhere and back, and when it is loaded anew from its address."""

        def shown():
            self.page.mouse.move(0, 0)
            self.address()
            self.drawn()
            state = "[...document.querySelectorAll('#page :is(input, select)')].map(each => each.value)"
            return self.page.locator("#page table, .flame, .lead, aside").all_inner_texts(), self.page.evaluate(state)

        before = shown()
        self.go("Overview")
        self.back()
        assert shown() == before
        self.reload()
        assert shown() == before

    def drawn(self):
        """Waits until the page has drawn what it was last told."""
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


class Mouse:
    def __init__(self, report):
        self.report, self.page = report, report.page

    def opens(self, view):
        self.follows(self.page.locator("nav").get_by_text(view, exact=True))
        return self.report.at(view)

    def follows(self, control):
        control.click()

    def picks_row(self, row):
        row.locator("> :nth-child(2):not(:has(a)), > :nth-child(3):not(:has(a))").first.click()

    def types(self, field, text):
        field.click()
        self.page.keyboard.type(text)

    def chooses(self, group, title):
        self.follows(group.get_by_role("button", name=title))

    def picks_bar(self, chart, position, count):
        left, right, width = 56, 14, chart.bounding_box()["width"]
        chart.click(position={"x": left + (position + 0.5) / count * (width - left - right), "y": 150})

    def zooms_flame(self, box):
        box.click()

    def zooms_timeline(self):
        self.page.locator("canvas[data-to]").hover()
        self.page.mouse.wheel(0, -300)
        expect(self.page.locator("canvas")).not_to_have_attribute("data-from", "0")

    def points_at_gap(self):
        """The stream is the fifth track of one row each, and is empty at first."""
        self.page.locator("canvas[data-to]").hover(position={"x": 100, "y": 24 + 4 * 46 + 24 + 9})


class Keyboard(Mouse):
    """Reaches everything with Tab, from wherever the focus is."""

    def reaches(self, control):
        control.wait_for()
        is_behind = "control => !!(control.compareDocumentPosition(document.activeElement) & 4)"
        key = "Shift+Tab" if control.evaluate(is_behind) else "Tab"
        if key == "Shift+Tab" and control.evaluate("control => !!control.closest('nav')"):
            # A browser's own shortcut goes to the top of the page, and Playwright cannot press that.
            self.page.locator("header button").focus()
            key = "Tab"
        handle = control.element_handle()
        for _ in range(300):
            if handle.evaluate("control => control === document.activeElement"):
                return
            self.page.keyboard.press(key)
        pytest.fail(f"Tab does not reach {control}")

    def presses(self, control, *keys):
        self.reaches(control)
        for key in keys:
            self.page.keyboard.press(key)

    def follows(self, control):
        self.presses(control, "Enter")

    def picks_row(self, row):
        self.follows(row.locator("a").first)

    def types(self, field, text):
        self.reaches(field)
        self.page.keyboard.type(text)

    def picks_bar(self, chart, position, count):
        self.presses(chart, "Home", *["ArrowRight"] * position, "Enter")

    def zooms_flame(self, box):
        self.presses(self.page.locator(".flame button").first, "ArrowDown")
        expect(box).to_be_focused()
        self.page.keyboard.press("Enter")

    def zooms_timeline(self):
        self.presses(self.page.locator("canvas"), "w", "w")

    def points_at_gap(self):
        self.presses(self.page.locator("canvas"), *["ArrowDown"] * 3)


def nanoseconds(text):
    number, _, unit = text.partition(" ")
    return float(number.replace(",", "")) * _UNITS[unit]


def content_of(file):
    return json.loads(re.search(r'<script type="application/json" id="content">(.*?)</script>', file.read_text())[1])


def report_of(source, folder, **options):
    profile = source if isinstance(source, stepscope.Profile) else stepscope.load(source)
    profile.report(folder / "page.html", **options)
    return folder / "page.html"


def waiting_for_the_gpu(folder):
    """In microseconds: input until 1,000; a product launched at 1,098 runs from 1,105 to 3,105, and a sum behind it
    until 3,205; the host waits for both, and the step ends at 3,206."""

    def step(timeline):
        timeline.load(1000)
        timeline.launch("aten::mm", 100, 2000, "void at::gemm<float>(int)")
        timeline.launch("aten::sum", 400, 100, "reduce")
        timeline.synchronize()
        timeline.backward()

    return profile_of(folder, step)


def tuned(run, folder):
    """A copy of the demo's run, with one trial that is made up."""
    copy = shutil.copytree(run, folder / "tuned")
    (finding, *_) = stepscope.load(copy).summary().findings
    speed = {"status": "faster", "speedup": 2.0, "speedup_low": 1.8, "speedup_high": 2.2, "basis": "measured"}
    measured = speed | {"results": "same", "peak_bytes": 1 << 30, "one_off_ns": 0, "rounds": 3, "remarks": []}
    measured |= dict.fromkeys(("difference", "differs_in", "payback_step"))
    change = {"remedy": "workers", "label": "num_workers=4", "instruction": "Pass num_workers=4.", "patch": "fix.patch"}
    place = {"file": finding["file"], "line": finding["line"], "is_by_hand": False, "on_top_of": []}
    patch = {"file": "fix.patch", "changes": ["num_workers=4"], "step_ns": 1, "diff": f"--- a\n+++ b\n-a\n+{MARKUP}"}
    basis = {"step_ns": 2, "peak_bytes": 1 << 30, "steps": 9, "ended_by": "done", "folder": "."}
    write_tuning(
        copy, no_tuning() | {"tuning": basis, "trials": [measured | change | place], "patch": measured | patch}
    )
    return copy
