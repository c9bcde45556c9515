"""What a window does to the job's heap: its memory is not reported as the job's, nor is a changed speed quoted."""

import json
import os
import platform
import random

import pytest

import programs
import stepscope
import support
from stepscope.capture.process.log import Log
from stepscope.capture.watching import memory_monitor
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.capture.windows.step_detector import Progress, StepBoundary
from stepscope.contract.layout import Call

MS, MIB, PAGE = 1_000_000, 1 << 20, os.sysconf("SC_PAGESIZE")
BEGAN = 1_700_000_000 * 10**9
STEPS, WINDOW = 60, range(10, 13)

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")


def made_run(folder, *lines, end):
    facts = {"facts": [{"pid": 1, "start_ns": BEGAN, "end_ns": end}]}
    (folder / "processes" / "host-1").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": "stepscope-run", "format_version": 1}))
    (folder / "processes" / "host-1" / "watch.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in (facts, *lines)))
    return stepscope.load(folder)


def window(start, end, number=0, **news):
    plain = {"window": number, "start_ns": start, "end_ns": end, "saved": True, "has_trace": False, "has_lines": False}
    return {"windows": [plain | news]}


def loop(folder, step_ms, faults, between_ms=lambda step: 0, on_cpu=1, **news):
    """A training loop with a window. `faults` is None for a log that has no counts."""
    ends, calls, counts, count = [BEGAN], [], [], 0
    for step in range(STEPS):
        start = ends[-1] + between_ms(step) * MS
        ends.append(start + round(step_ms(step) * MS))
        for call, begins, until in ((Call.FORWARD, 0, 4), (Call.BACKWARD, 4, 8), (Call.OPTIMIZER, 8, 12)):
            calls.append([call, 1, *(start + (ends[-1] - start) * each // 12 for each in (begins, until)), 3, 8])
        if faults:
            counts.append([ends[-1], count := count + round(faults(step))])
    trim = [[100, 100, 10, ends[WINDOW.stop] + 1]] * 2
    opened = window(ends[WINDOW.start], ends[WINDOW.stop], sizes_closing=trim, **news)
    cpu_time = [[end, round((end - BEGAN) * on_cpu)] for end in ends]
    return made_run(folder, {"calls": calls, "page_faults": counts, "cpu_time": cpu_time}, opened, end=ends[-1] + MS)


def changing(before, after):
    return lambda step: before if step < WINDOW.start else after


def changes(profile):
    return [code for code in support.warning_counts(profile.summary()) if code.endswith("_after_window")]


@pytest.mark.parametrize(
    ("times", "faults", "code"),
    [
        ((48, 40), (3000, 0), "faster_after_window"),
        ((48, 27), (6300, 0), "faster_after_window"),  # so much that the early steps look like warm-up
        ((30, 45), (500, 6000), "slower_after_window"),
    ],
)
def test_the_step_time_is_from_before_a_window_that_changed_it(tmp_path, times, faults, code):
    profile = loop(tmp_path, changing(*times), changing(*faults))
    summary = profile.summary()
    assert changes(profile) == [code]
    assert (summary.step_ns, summary.step_mean_ns, summary.steady_steps) == (times[0] * MS, times[0] * MS, 9)
    assert summary.warmup_steps == 1
    (message,) = [each["message"] for each in summary.warnings if each["code"] == code]
    assert f"from {faults[0]:,} a step to {faults[1]:,}" in message


def test_a_change_is_seen_on_a_machine_that_is_busy_throughout(tmp_path):
    assert changes(loop(tmp_path, changing(240, 200), changing(3000, 0), on_cpu=0.2)) == ["faster_after_window"]


UNCHANGED = {
    "the machine became quiet": (changing(48, 30), lambda step: 3000),
    "the machine became busy": (changing(30, 48), lambda step: 3000),
    "too few faults to matter": (changing(48, 30), changing(300, 0)),
    "fewer faults at no gain": (lambda step: 48, changing(3000, 0)),
    "fewer faults but slower": (changing(30, 48), changing(3000, 0)),
    "settled before the window": (lambda step: 40 if step < 7 else 30, lambda step: 6000 * (step < 7)),
    "settling all along": (lambda step: 30 + max(12 - step, 0), lambda step: 800 * max(12 - step, 0)),
    "inputs keep growing": (lambda step: 30 + step, lambda step: 500 * step),
    "changed long after": (lambda step: 48 if step < 25 else 30, lambda step: 6000 * (step < 25)),
    "a log without counts": (changing(48, 40), None),
}


@pytest.mark.parametrize("case", UNCHANGED)
def test_a_change_that_is_not_the_windows_leaves_the_later_steps_steady(tmp_path, case):
    profile = loop(tmp_path, *UNCHANGED[case])
    assert changes(profile) == []
    assert all(step["steady"] for step in profile.steps().rows[WINDOW.stop :])


def test_faults_that_come_and_go_are_no_change(tmp_path):
    for seed in range(8):
        choice = random.Random(seed)
        faults = [choice.choice((0, 1500, 15000)) for _ in range(STEPS)]
        times = [40 + each / 400 + choice.uniform(0, 10) for each in faults]
        assert changes(loop(tmp_path / str(seed), times.__getitem__, faults.__getitem__)) == [], seed


def test_rare_costs_after_the_change_are_still_found(tmp_path):
    profile = loop(tmp_path, changing(48, 36), changing(6000, 0), between_ms=lambda step: 560 * (step == 40))
    assert (changes(profile), profile.summary().step_ns) == (["faster_after_window"], 48 * MS)
    assert [row["step"] for row in profile.sql("FROM stalls").rows] == [40]
    assert profile.summary().findings_basis["step_ns"] == (48 + 560 // 56) * MS


def test_the_step_that_fetches_trimmed_pages_again_is_not_steady(tmp_path):
    steps = loop(tmp_path, lambda step: 30, lambda step: 0, trimmed=True).steps().rows
    assert [step["step"] for step in steps if not step["steady"]] == [0, *WINDOW, WINDOW.stop]


@pytest.mark.parametrize(
    ("faults", "kept", "step_ms", "device", "asked"),
    [(3000, 0, 40, None, 28), (3000, 0, 40, 0, 0), (3000, 3000, 40, None, 0), (3000, 0, 1000, None, 0),
     (10**6, 0, 8000, None, 28)],
    ids=["given back", "on a GPU", "only growing", "a small share", "long steps"],
)  # fmt: skip
def test_undisturbed_steps_are_asked_for_only_where_pages_are_given_back(
    monkeypatch, tmp_path, faults, kept, step_ms, device, asked
):
    step, wanted = 0, 0
    monkeypatch.setattr(memory_monitor, "now", lambda: step * step_ms * MS)
    monkeypatch.setattr(memory_monitor, "thread_time_ns", lambda: step * step_ms * MS)
    monkeypatch.setattr(memory_monitor, "page_faults", lambda: step * faults)
    monkeypatch.setattr(memory_monitor, "private_resident_bytes", lambda: step * kept * PAGE)
    monkeypatch.setattr(memory_monitor.cuda, "device_memory", lambda device: None)
    log, progress = Log(str(tmp_path / "watch.jsonl")), Progress()
    gauged = memory_monitor.MemoryMonitor(log, progress, clock := DeviceClock(log))
    clock.index = device
    for step in range(1, 30):
        progress.count((StepBoundary.OPTIMIZER, 0), step * step_ms * MS)
        gauged.step_ended(step * step_ms * MS)
        wanted += progress.gives_pages_back
    assert wanted == asked


def at(ms):
    return BEGAN + ms * MS


def sizes(ms, resident, peak, heap):
    return [resident * MIB, peak * MIB, heap * MIB, at(ms)]


def readings(*rows):
    """Each is a time, the resident size and its peak."""
    return {
        "resident": [[at(ms), size * MIB] for ms, size, _ in rows],
        "resident_peak": [[at(ms), peak * MIB] for ms, _, peak in rows],
    }


def resident(profile):
    rows = profile.sql("FROM memory_readings WHERE measure = 'resident' ORDER BY time_ns").rows
    return {round((row["time_ns"] - BEGAN) / MS): row["bytes"] // MIB for row in rows}


# The job holds 300 MiB throughout. Preparing takes 20, opening 5, the buffers 80 and saving 300; 35 stay.
FOOTPRINT = {
    "sizes_preparing": [sizes(50, 300, 300, 100), sizes(60, 320, 320, 120)],
    "sizes_opening": [sizes(100, 320, 320, 120), sizes(110, 325, 325, 120)],
    "sizes_closing": [sizes(200, 405, 405, 200), sizes(300, 335, 705, 120)],
}


def test_a_windows_memory_is_left_out_at_every_stage(tmp_path):
    seen = readings((10, 300, 300), (80, 320, 320), (150, 360, 360), (250, 700, 700), (400, 335, 705))
    profile = made_run(tmp_path, seen, window(at(110), at(200), **FOOTPRINT), end=at(500))
    assert resident(profile) == dict.fromkeys((10, 50, 80, 100, 150, 200, 400), 300)


@pytest.mark.parametrize(
    ("rows", "peak"),
    [([(10, 200, 200), (20, 250, 290)], 290), ([(10, 200, 900), (20, 250, 900)], 250)],
    ids=["between readings", "before the recording"],
)
def test_a_peak_counts_if_it_was_reached_while_recording(tmp_path, rows, peak):
    assert made_run(tmp_path, readings(*rows), end=at(500)).summary().peak_resident_bytes == peak * MIB


def test_a_peak_in_the_programs_pause_does_not_count(tmp_path):
    seen = readings((10, 200, 200), (40, 210, 900), (60, 210, 220))
    profile = made_run(tmp_path, seen, {"pauses": [[at(20)], [at(30)]]}, end=at(500))
    assert profile.summary().peak_resident_bytes == 210 * MIB


def test_what_the_job_gains_in_a_window_is_its_own(tmp_path):
    footprint = {
        "sizes_opening": [sizes(100, 300, 300, 100), sizes(110, 300, 300, 100)],
        "sizes_closing": [sizes(200, 820, 1020, 620), sizes(300, 800, 1020, 600)],
    }
    profile = made_run(tmp_path, readings((400, 800, 1020)), window(at(110), at(200), **footprint), end=at(500))
    assert (profile.summary().peak_resident_bytes, resident(profile)[400]) == (1000 * MIB, 800)


@pytest.mark.parametrize(
    ("faults", "later", "grown", "peak"),
    [(3000, 330, 0, 300), (3000, 330, 20, 320), (3000, 400, 0, 400), (0, 330, 0, 330)],
    ids=["spread over holes", "a leak", "too much for the holes", "nothing was given back before"],
)
def test_tensors_that_spread_over_a_windows_holes_raise_no_peak(tmp_path, faults, later, grown, peak):
    footprint = {
        "collectors": ["Operators"],
        "sizes_opening": [sizes(100, 280, 300, 100), sizes(110, 280, 300, 100)],
        "sizes_closing": [sizes(200, 340, 345, 105), sizes(300, 280, 420, 100)],
    }
    steps = {
        "page_faults": [[at(10 * step), faults * step] for step in range(1, 10)],
        "step_memory": [[at(400), (100 + grown) * MIB, -1, -1, 0]],
    }
    seen = readings((5, 250, 250), (50, 280, 300), (400, later, 420))
    profile = made_run(tmp_path, steps, seen, window(at(110), at(200), **footprint), end=at(500))
    assert profile.summary().peak_resident_bytes == peak * MIB


def test_buffers_that_many_windows_reuse_are_subtracted_once(tmp_path):
    lines = [
        window(
            at(ms + 1),
            at(ms + 5),
            number,
            sizes_opening=[sizes(ms + each, 306 if number else 300, 306, 100) for each in (0, 1)],
            sizes_closing=[sizes(ms + 5, 306, 306, 106), sizes(ms + 6, 306, 306, 100)],
        )
        for number, ms in enumerate(range(10, 400, 10))
    ]
    assert resident(made_run(tmp_path, *lines, readings((450, 306, 306)), end=at(500)))[450] == 300


def test_a_log_that_does_not_say_what_was_ours_keeps_its_readings(tmp_path):
    seen = {"resident": [[at(10), 300 * MIB], [at(150), 360 * MIB], [at(400), 335 * MIB]]}
    assert resident(made_run(tmp_path, seen, window(at(110), at(200)), end=at(500))) == {10: 300, 150: 360, 400: 335}


PRINT_SIZES = """
status = dict(line.split(":") for line in open("/proc/self/status"))
print(*(int(status[name].split()[0]) << 10 for name in ("VmHWM", "VmRSS")))
"""
MANY_OPERATORS = """
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(300)))
optimizer = torch.optim.Adam(model.parameters())
for step in range(11):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""


def bare_and_recorded(folder, body):
    """With the peak and the last size that each process printed."""
    run = programs.record(folder, body + PRINT_SIZES, fresh=True)
    return run, *(tuple(map(int, each.stdout.split())) for each in (programs.plain(run.script), run.process))


@needs_glibc
def test_many_operators_leave_the_reported_memory_as_it_is_bare(tmp_path):
    run, (bare_peak, bare_last), (true_peak, true_last) = bare_and_recorded(tmp_path, MANY_OPERATORS)
    assert true_peak > bare_peak + 100 * MIB, "the window was too small to show anything"
    assert true_last - bare_last < (true_peak - bare_peak) / 4
    assert run.profile.summary().peak_resident_bytes == pytest.approx(bare_peak, abs=20 * MIB)
    assert [step["resident_bytes"] for step in run.steps[3:]] == pytest.approx([bare_last] * 8, abs=20 * MIB)


@needs_glibc
def test_a_brief_peak_in_a_program_without_a_loop_is_reported(tmp_path):
    run, (bare_peak, bare_last), _ = bare_and_recorded(tmp_path, "torch.ones(50 << 20).sum()\n")
    assert bare_peak > bare_last + 150 * MIB
    assert run.profile.summary().peak_resident_bytes == pytest.approx(bare_peak, abs=20 * MIB)


# Whether a real heap gives pages back varies from run to run, so this program does so until it meets a window.
FAULTS_UNTIL_A_WINDOW = """
import mmap
model, has_met_one = mlp(), False
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    has_met_one |= step > 0 and torch.autograd._profiler_enabled()
    if not has_met_one:
        with mmap.mmap(-1, 4000 * mmap.PAGESIZE) as pages:
            pages[:: mmap.PAGESIZE] = bytes(4000)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""


@needs_glibc
@pytest.mark.parametrize(
    ("flags", "windows"), [((), [0, *range(5, 11)]), (("--window-start", "9"), [0, *range(9, 15)])]
)
def test_the_memory_window_waits_for_steps_that_show_the_jobs_own_faults(tmp_path, flags, windows):
    run = programs.record(tmp_path, FAULTS_UNTIL_A_WINDOW, *flags)
    assert [step["step"] for step in run.steps if step["recorded"] > 0.5] == windows
    faults = dict(run.sql("SELECT step, page_faults FROM steps"))
    assert [faults[step] for step in range(2, windows[1])] == pytest.approx([4000] * (windows[1] - 2), abs=400)
    assert max(faults[step] for step in range(20, 29)) < 400


@needs_glibc
def test_a_census_does_not_raise_mallocs_threshold(tmp_path):
    body = """
    import ctypes
    from stepscope.capture.torch_internals.live_objects import instances
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    def is_mapped(size):
        return bool(ctypes.c_size_t.from_address(libc.malloc(size) - 8).value & 2)  # the chunk's flag
    size, kept = 6 << 20, [None] * 1_000_000
    for place in range(len(kept)):
        kept[place] = []
    before = is_mapped(size)
    found = instances(nn.Linear)
    print(before, is_mapped(size))
    """
    assert programs.plain(programs.write(tmp_path, body)).stdout == "True True\n"


TAKEN_AWAY = """
import threading
def profile():
    may_start.wait()
    time.sleep(0.1)  # The window's thread is waiting by then, so it cannot close the window.
    with torch.profiler.profile(): pass
model, may_start, other = mlp(), threading.Event(), threading.Thread(target=profile)
other.start()
for step, (x,) in enumerate(batches(9)):
    model(x).sum().backward()
    if step == 5:
        for _ in range(30_000): torch.empty(1)
        may_start.set(), other.join()
"""


@needs_glibc
def test_the_buffers_of_a_window_that_was_taken_away_are_left_out(tmp_path):
    run = programs.record(tmp_path, TAKEN_AWAY, "--memory-steps", 0)
    *_, last = resident(run.profile).values()
    assert "lost" in " ".join(run.warnings)
    assert last == pytest.approx(run.steps[4]["resident_bytes"] // MIB, abs=6)
