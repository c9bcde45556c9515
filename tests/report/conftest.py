import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from programs import record
from report.pages import PROGRAM, Report

expect.set_options(timeout=30_000)


# Not for the whole session: Playwright keeps an event loop running in this thread, which other tests would inherit.
@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="module")
def browser(request, playwright):
    """It is Chromium, unless a test asks for Firefox. Both are the system's own."""
    name = getattr(request, "param", "chromium")
    if not (program := shutil.which(name) or shutil.which(f"{name}-esr")):
        pytest.skip(f"needs {name} on PATH")
    options = {"channel": "moz-firefox"} if name == "firefox" else {"args": ["--disable-gpu"]}
    started = getattr(playwright, name).launch(executable_path=program, **options)
    yield started
    started.close()


@pytest.fixture
def show(browser):
    """Opens a page from disk. The test fails if the page logs anything or asks for anything."""
    opened = []

    def show(file, width=1366, **options):
        context = browser.new_context(viewport={"width": width, "height": 768}, offline=True, **options)
        opened.append(Report(context.new_page(), file))
        return opened[-1]

    yield show
    for report in opened:
        report.page.context.close()
    assert [complaint for report in opened for complaint in report.complaints] == []


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "secret project"
    folder.mkdir()
    return record(folder, PROGRAM, report=True, status=3)
