"""Real stalls of each kind, in one job."""

import gzip
import json
import shutil

import pytest

import stepscope
from flight.flights import LOOP, STALL_SECONDS, calls, fly, rings_of, stalls_of
from programs import MS, record
from reading.terminal import command, refusal
from report.pages import content_of
from support import warning_counts

pytestmark = pytest.mark.slow

PROGRAM = """
import gc, threading

def sized_to_stall(work, size):
    start = time.process_time()
    work(size)
    return size * 1.5 * STALL / (time.process_time() - start)

def spin():
    until = time.thread_time() + STALL
    while time.thread_time() < until: [number * number for number in range(1000)]  # loop

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 170
    def __getitem__(self, index):
        if index == 30:
            time.sleep(STALL)  # load
        return (torch.ones(4),)

class Slow:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(STALL)

numbers = int(sized_to_stall(lambda size: sum(range(size)), 2_000_000))
square = torch.ones(300, 300)
products = int(sized_to_stall(lambda size: [square @ square is None for _ in range(size)], 40))
reading, writing = os.pipe()

def each_step(step):
    if step == 20:
        time.sleep(STALL)  # sleep
    elif step == 45:
        Slow(); gc.collect()  # collect
    elif step == 60:
        for _ in range(products): square @ square  # multiply
    elif step == 75:
        sum(range(numbers))  # sum
    elif step == 90:
        spin()
    elif step == 105:
        threading.Timer(STALL, os.write, (writing, b".")).start()
        os.read(reading, 1)  # read
    elif step == 120:
        (weight := torch.ones(1, requires_grad=True)).register_hook(lambda _: spin())
        weight.sum().backward()
    elif step == 135:
        stepscope.pause(); time.sleep(STALL); stepscope.resume()

import stepscope
model = train(170, each_step, loader=DataLoader(Samples()))
with torch.no_grad():
    for _ in range(12):
        model(torch.ones(1, 4)); time.sleep(STALL / 10)
train(5, each_step, model)
"""
PLANTED = {
    20: ("sleep", "sleep", "time.sleep"),
    30: ("input", "load", "DataLoader"),
    45: ("gc", None, "garbage collection"),
    60: ("operator", "multiply", "aten::mm"),
    75: ("python", "sum", "held the GIL, in or shortly before sum"),
    90: ("python", "loop", "Python"),
    105: ("io", "read", "os.read"),
    120: ("python", "loop", "Python code inside autograd"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fly(tmp_path_factory.mktemp("planted"), PROGRAM, "--flight-saves", 12)


@pytest.mark.parametrize("step", PLANTED)
def test_each_has_its_step_length_cause_and_line(run, step):
    stall, (kind, marker, named) = stalls_of(run)[step], PLANTED[step]
    assert (stall["kind"], stall["file"], stall["has_ended"]) == (kind, str(run.script), True), stall
    assert named in stall["cause"] and (marker is None or stall["line"] == run.line(marker))
    assert stall["duration_ns"] == run.steps[step]["duration_ns"] > 200 * MS > 4 * stall["usual_ns"]
    assert stall["operators"] > 0 and stall["overwritten"] == 0 and (run.folder / stall["ring"]).is_file()


def test_evaluation_pauses_and_windows_are_no_stalls_and_use_up_no_save(run):
    assert stalls_of(run).keys() == PLANTED.keys()
    assert len(rings_of(run)) == len(PLANTED)


def test_the_summary_says_how_to_look_closer(run):
    printed = " ".join(run.process.stderr.split())
    assert "8 stalls cost" in printed and f"program.py:{run.line('sleep')} in each_step" in printed
    assert "add `--stall " in printed


def test_late_samples_leave_the_times_of_lines_alone(run):
    (slept,) = [row["time_ns"] for row in run.profile.lines().rows if row["line"] == run.line("sleep")]
    assert slept == pytest.approx(STALL_SECONDS * 1e9, rel=0.35)


def test_a_stall_alone_has_its_own_operators_lines_and_modules(run):
    stall = stepscope.load(run.folder, stall=60)
    assert [(row["step"], row["duration_ns"]) for row in stall.steps().rows] == [(60, run.steps[60]["duration_ns"])]
    assert stall.ops().rows[0]["name"] == "aten::mm" and calls(stall)["aten::addmm"] == 2
    assert stall.lines().rows[0]["line"] == run.line("multiply")
    layers = {row["path"]: row for row in stall.modules().rows}
    assert layers.keys() == {"", "0", "1", "2"} and all(
        row["forward_ns"] * row["backward_ns"] for row in layers.values()
    )
    where = "SELECT phase, path, line FROM events WHERE name IN ('aten::relu', 'aten::threshold_backward') ORDER BY id"
    assert [tuple(row.values()) for row in stall.sql(where).rows] == [
        (phase, "1", run.line("passes")) for phase in ("forward", "backward")
    ]
    summary = stall.summary()
    assert summary.stalls == [stalls_of(run)[60]] and not summary.findings and not summary.warnings


def test_a_ring_is_a_source_with_the_runs_own_step_numbers(run):
    stall = stalls_of(run)[30]
    ring = stepscope.load(run.folder / stall["ring"])
    numbers = [row["step"] for row in ring.steps().rows]
    assert numbers[0] < 20 and numbers[-1] >= 30 and numbers == list(range(numbers[0], numbers[-1] + 1))
    assert calls(ring)["aten::addmm"] == 2 * len(numbers)
    assert [each["step"] for each in ring.summary().stalls] == [20, 30]


@pytest.mark.parametrize(
    "name", ["summary", "steps", "ops", "modules", "lines", "device", "kernels", "memory", "ranks", "whatif"]
)
def test_every_command_reads_a_stall_a_ring_and_a_ring_out_of_its_folder(run, name, tmp_path):
    ring = run.folder / stalls_of(run)[20]["ring"]
    for source in ([run.folder, "--stall", 20], [ring], [shutil.copy(ring, tmp_path / "sent to me")]):
        status, out, err = command(name, *source)
        assert status == 0 and out, err
        assert not any(advice in out + err for advice in ("--window-start", "record_shapes", "under a profiler"))


def test_the_timeline_and_the_export_of_a_stall_have_its_operators(run, tmp_path):
    stall = stepscope.load(run.folder, stall=60)
    stall.report(tmp_path / "stall.html")
    views = content_of(tmp_path / "stall.html")["views"]
    assert [step["title"].partition(": ")[2] for step in views["timeline"]["steps"]] == ["stall"]
    assert "aten::mm" in views["timeline"]["texts"]
    assert views["overview"]["stalls"]["rows"][0]["place"].endswith(f"program.py:{run.line('multiply')}")
    stall.export(tmp_path / "stall.json")
    exported = json.loads((tmp_path / "stall.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::mm" for event in exported) == calls(stall)["aten::mm"]


def test_a_step_with_no_ring_is_refused_with_those_that_have_one(run):
    assert "these are: 20, 30, 45, 60, 75, 90, 105, 120" in refusal("ops", run.folder, "--stall", 21)
    assert "needs a run folder" in refusal("ops", rings_of(run)[0], "--stall", 20)
    assert "give one of them" in refusal("ops", run.folder, "--stall", 20, "--trigger", 1)


def test_damage_to_a_ring_costs_only_that_ring(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    cut, garbled, gone = (copy / stalls_of(run)[step]["ring"] for step in (20, 30, 120))
    cut.write_bytes(cut.read_bytes()[:-1000])
    garbled.write_bytes(garbled.read_bytes().replace(b'"entries": ', b'"entries": -', 1))
    gone.unlink()
    summary = stepscope.load(copy).summary()
    assert [stall["step"] for stall in summary.stalls] == list(PLANTED)
    assert summary.stalls[-1]["operators"] == 0 and summary.stalls[-1]["line"] == run.line("loop")
    assert sum(each["code"] == "ring_unreadable" for each in summary.warnings) == 2
    assert "truncated" in warning_counts(stepscope.load(cut).ops())
    assert "first line is damaged" in refusal("ops", garbled)


def test_out_of_its_folder_a_ring_has_none_of_our_own_pauses(run, tmp_path):
    alone = stepscope.load(shutil.copy(run.folder / stalls_of(run)[20]["ring"], tmp_path))
    ((last_pause,),) = run.sql("SELECT max(start_ns + duration_ns) FROM phases WHERE phase = 'profiler' AND step < 20")
    assert alone.sql("SELECT min(start_ns) AS first FROM events").rows[0]["first"] >= last_pause


def test_a_ring_that_was_compressed_for_sending_reads_the_same(run, tmp_path):
    plain, packed = shutil.copy(rings_of(run)[0], tmp_path / "ring.bin"), tmp_path / "ring.bin.gz"
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    assert stepscope.load(packed).ops().rows == stepscope.load(plain).ops().rows


def test_without_the_recorder_stalls_have_a_cause_but_no_operators(tmp_path):
    body = """
def each_step(step):
    if step == 25:
        time.sleep(STALL)  # sleep
train(40, each_step)
"""
    run = record(tmp_path, LOOP + body, "--stall-ms", 200)
    ((step, stall),) = stalls_of(run).items()
    assert (step, stall["kind"], stall["line"], stall["operators"]) == (25, "sleep", run.line("sleep"), 0)
    assert "--flight-recorder" in run.process.stderr
    assert "record with --flight-recorder" in refusal("ops", run.folder, "--stall", 25)
