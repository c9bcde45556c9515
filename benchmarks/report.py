"""Measures the report of ever larger traces: its size, the time to write it, its first screen, and zooming.

Each size comes in many short steps and in ten long ones, whose timelines are the largest that a page
embeds. The controls are the first summary of the same trace, and an empty page in the same browser.

Writing is timed once the trace has been read. It needs playwright, and `chromium` on PATH, which runs without a GPU.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

from playwright.sync_api import Browser, sync_playwright

from measuring import measure
from tiling import Tiled, write_tiled
from training_step import training_step

_ROUNDS = 5
# From the start of navigation until the frame that holds the first screen has been drawn.
_WHEN_SHOWN = """
addEventListener("DOMContentLoaded", () => requestAnimationFrame(() => setTimeout(() => {
    window.shownAt = performance.now();
})))
"""
# One turn of the wheel in each frame, in and out again. Most frames show much of the step, which costs most.
_ZOOM = """async () => {
    const canvas = document.querySelector("canvas") ?? document.body, box = canvas.getBoundingClientRect();
    const times = [], ranges = new Set();
    for (let frame = 0; frame <= 240; frame++) {
        const deltaY = frame % 120 < 60 ? -60 : 60, at = { clientX: box.x + box.width / 2, clientY: box.y + 100 };
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY, bubbles: true, cancelable: true, view: window, ...at }));
        await new Promise(requestAnimationFrame);
        times.push(performance.now());
        ranges.add(canvas.dataset.to);
    }
    if (canvas !== document.body && ranges.size < 50) throw new Error("the timeline did not zoom");
    return times.slice(1).map((time, frame) => time - times[frame]);
}"""


def write_ten_steps(trace: Path, megabytes: float) -> Tiled:
    """The step's own marks are renamed, and ten others are put after the last event."""
    text, tile = training_step(), trace.with_name("tile.json")
    mark = next(event for event in json.loads(text)["traceEvents"] if event["name"].startswith("ProfilerStep#"))
    tile.write_text(text.replace("ProfilerStep#", "Microbatch "))
    tiled = write_tiled(trace, megabytes, tile)
    length = (tiled.end_us - tiled.start_us) / 10
    marks = [mark | {"name": f"ProfilerStep#{n}", "ts": tiled.start_us + n * length, "dur": length} for n in range(10)]
    with trace.open("r+b") as file:
        start = file.seek(-1000, os.SEEK_END)
        events, _, rest = file.read().rpartition(b"]")
        file.seek(start)
        file.write(events + b"," + json.dumps(marks)[1:].encode() + rest)
    return tiled


def first_screen_ms(browser: Browser, file: Path) -> float:
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        page = context.new_page()
        page.add_init_script(_WHEN_SHOWN)
        page.goto(file.as_uri())
        page.wait_for_selector("main[data-view]", state="attached")
        page.wait_for_timeout(300)
        return page.evaluate("shownAt")


def frames_ms(browser: Browser, file: Path) -> list[float]:
    with browser.new_context(viewport={"width": 1366, "height": 900}) as context:
        page = context.new_page()
        page.goto(f"{file.as_uri()}#timeline")
        page.wait_for_timeout(500)
        return page.evaluate(_ZOOM)


def in_the_browser(browser: Browser, file: Path) -> str:
    shown, frames = median(first_screen_ms(browser, file) for _ in range(_ROUNDS)), frames_ms(browser, file)
    return f"{file.stat().st_size / 1e6:.2f} | {shown:.0f} | {median(frames):.1f} | {quantiles(frames, n=20)[-1]:.1f}"


def written(trace: Path, page: Path) -> str:
    with tempfile.TemporaryDirectory() as cache:
        summary, report = (
            measure([sys.executable, "-m", "stepscope", *arguments], STEPSCOPE_CACHE=cache)
            for arguments in (["summary", trace], ["report", trace, "-o", page])
        )
    return f"{report.seconds:.1f} s ({report.seconds / summary.seconds:.2f}x) | {report.megabytes:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 200, 2000], help="sizes of JSON")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("this needs chromium on PATH")

    print("| Trace | Writing | Its memory | Page, MB | First screen, ms | Frame, ms | Its p95 |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        trace, page = Path(folder, "trace.json"), Path(folder, "page.html")
        page.write_text("<!doctype html><main data-view>Nothing</main>")
        print(f"| An empty page | | | {in_the_browser(browser, page)} |", flush=True)
        for megabytes in options.megabytes:
            for shape, write in (("short steps", write_tiled), ("ten steps", write_ten_steps)):
                size = write(trace, megabytes).bytes / 1e6
                print(
                    f"| {size:,.0f} MB, {shape} | {written(trace, page)} | {in_the_browser(browser, page)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
