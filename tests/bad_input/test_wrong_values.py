"""Well-formed files with values that no writer gives. Each once ended in a traceback, or was misread."""

import json

import pytest

from bad_input import made_run
from bad_input.made_run import BEGAN
from reading import made_traces as made
from reading.terminal import refusal
from stepscope.contract import layout
from stepscope.ingest.derive.pipeline import derive_tables
from stepscope.ingest.formats.registry import read_file
from stepscope.ingest.formats.run.process import read_process
from stepscope.ingest.recording import LONGEST_EVENT_NS


@pytest.fixture
def process(tmp_path):
    return made_run.write(tmp_path / "run") / layout.PROCESSES / made_run.PROCESS


def derived(recording):
    """Its tables, and the codes of its warnings."""
    tables = dict(derive_tables(recording))
    return tables, set(tables["warnings"]["code"])


def edit(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ('{"new": ' + "[" * 3000, "truncated"),
        ({"facts": [{"crash": 0.5}]}, "truncated"),
        ({"facts": [{"end_ns": 2**64}]}, "truncated"),
        ({"facts": [{"device_name": 7}]}, "truncated"),
        ({"resident": [[BEGAN, 10**30]]}, "truncated"),
        ({"calls": [[9, 0, BEGAN, BEGAN, 0, 0]]}, "truncated"),
        ({"windows": [{"window": 1, "shift_ns": []}]}, "truncated"),
        ({"windows": [{"saved": True}]}, "truncated"),
        ({"out_of_memory": [{"site": ["train.py", 1]}]}, "truncated"),
        ({"windows": [{"window": 9, "saved": True}]}, "unreadable_events"),
        ({"samples": [[BEGAN, BEGAN, 99]]}, "unreadable_events"),
        ({"stacks": [[7, 0], [0, 99]], "samples": [[BEGAN, BEGAN, 4], [BEGAN, BEGAN, 5]]}, "unreadable_events"),
        ({"calls": [[2, 0, BEGAN + 1, BEGAN, 0, 0]]}, "unreadable_events"),
        ({"rings": [{"ring": 5, "start_ns": BEGAN}]}, "ring_unreadable"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_wrong_last_line_of_a_log_costs_only_itself(line, code, process):
    before, sound = derived(read_process(process))
    with (process / layout.LOG).open("a") as log:
        print(line if isinstance(line, str) else json.dumps(line), file=log)
    after, codes = derived(read_process(process))
    assert codes - sound == {code}
    assert after["steps"]["duration_ns"].tolist() == before["steps"]["duration_ns"].tolist()


def test_a_failed_allocation_of_which_only_the_time_is_known(process):
    log = [{"facts": [{"start_ns": BEGAN}]}, {"out_of_memory": [{"time_ns": BEGAN + 1}]}]
    (process / layout.LOG).write_text("\n".join(map(json.dumps, log)))
    assert read_process(process).memory.failure.time_ns == BEGAN + 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (layout.window_costs(1), lambda rows: rows[0].pop()),
        (layout.window_python(1), lambda traced: traced["modules"][0].pop()),
        (layout.window_python(1), lambda traced: traced.update(lines=[0, 2**64, 0])),
        (layout.window_python(1), lambda traced: traced.update(lines=[0, 1, 99])),
        (layout.window_python(1), lambda traced: traced.update(module_calls=[5, 1, 0])),
        (layout.window_python(1), lambda traced: traced.pop("pid")),
    ],
)
def test_a_wrong_file_of_a_window_is_named_and_its_operators_are_kept(name, change, process):
    operators = len(read_process(process).events)
    edit(process / name, change)
    recording = read_process(process)
    assert [name in notice.message for notice in recording.notices if notice.code == "window_unreadable"] == [True]
    assert len(recording.events) == operators


@pytest.mark.parametrize("wrong", [{"command": [["python"]]}, {"git_commit": 7}, {"stall": {"ms": "x"}}], ids=str)
def test_a_wrong_value_in_the_manifest_is_named(wrong, process):
    edit(process.parents[1] / layout.MANIFEST, lambda manifest: manifest.update(wrong))
    assert f"$.{next(iter(wrong))}" in refusal("summary", process.parents[1])


@pytest.mark.parametrize(
    "event",
    [made.op("a", 0, 1_700_000_000_000_000), made.kernel(0, 39 * 10**14), made_run.allocation(0, -(2**63), 64), [1]],
    ids=["operator from the epoch", "endless kernel", "impossible free", "list"],
)
def test_an_impossible_event_is_counted_and_left_out(event, tmp_path):
    (recording,) = read_file(made.write(tmp_path / "trace.json", [event, made.op("b", 0, 1)]), None)
    assert (len(recording.events), len(recording.device_events), len(recording.allocations)) == (1, 0, 0)
    assert [notice[:2] for notice in recording.notices] == [("unreadable_events", 1)]


def test_a_time_base_of_endless_digits_is_ignored(tmp_path):
    (recording,) = read_file(
        made.write(tmp_path / "t.json", [made.op("a", 1, 1)], baseTimeNanoseconds="9" * 5000), None
    )
    assert recording.events.start.tolist() == [1000]


def test_times_that_add_up_to_too_much(tmp_path):
    events = [made.op("a", 0, LONGEST_EVENT_NS // 1000, tid) for tid in range(4000)]
    assert "more than 64 bits" in refusal("ops", made.write(tmp_path / "trace.json", events))


def test_whole_numbers_that_another_tool_saved_with_a_point(tmp_path):
    (trace,) = read_file(made.write(tmp_path / "t.json", [made.op("a", 1, 1)], distributedInfo={"rank": 30.0}), None)
    (tmp_path / "timeline.json").write_text("[[1000.0, 2.0, 512.0, 4.0]]")
    (timeline,) = read_file(tmp_path / "timeline.json", None)
    assert (trace.process.rank, timeline.allocations.bytes.tolist()) == (30, [512])


def test_blank_lines_do_not_end_a_log(process):
    before, log = read_process(process), process / layout.LOG
    log.write_text(log.read_text().replace("\n", "\n \n"))
    after = read_process(process)
    assert (len(after.watch.calls), after.notices) == (len(before.watch.calls), before.notices)
