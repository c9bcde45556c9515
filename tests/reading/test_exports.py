"""Exports hold the capture, and keep the rules of the tools that open them."""

import json
from collections import Counter, defaultdict

import pyarrow.parquet as pq
import pytest

import stepscope
from reading import oracle
from reading.made_traces import US, annotation, call, kernel, load, op, select, training, write
from reading.terminal import command, refusal
from stepscope.store.schema import TABLES
from support import TRACES, needs_traces


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "trace.json"
    return write(path, [*training(), op('a "quoted"\n\\ 🔥', 2990, 1.001)], baseTimeNanoseconds=1735632360000000001)


def perfetto_events(profile, folder):
    profile.export(folder / "out.json")
    return oracle.read(folder / "out.json")["traceEvents"]


def check_perfettos_rules(events):
    """It drops a slice that overlaps another on its track without nesting, and ends a flow at its first end."""
    named = {(each["pid"], each["tid"]) for each in events if each["ph"] == "M" and each["name"] == "thread_name"}
    tracks = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            start = oracle.nanoseconds(each["ts"])
            tracks[each["pid"], each["tid"]].append((start, start + oracle.nanoseconds(each["dur"])))
    assert tracks.keys() <= named
    assert all(0 < number < 2**31 for track in named for number in track)
    for slices in tracks.values():
        open_ends = []
        for start, end in sorted(slices, key=lambda each: (each[0], -each[1])):
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            assert not open_ends or end <= open_ends[-1]
            open_ends.append(end)
    starts = {(*track, start) for track, slices in tracks.items() for start, _ in slices}
    flows = [each for each in events if each["ph"] in "sf"]
    assert all((each["pid"], each["tid"], oracle.nanoseconds(each["ts"])) in starts for each in flows)
    begun, ended = (Counter(each["id"] for each in flows if each["ph"] == end) for end in "sf")
    assert begun == ended and set(begun.values()) <= {1}


def test_perfetto_holds_every_event_to_the_nanosecond(trace, tmp_path):
    profile = stepscope.load(trace)
    assert command("export", trace, "-o", tmp_path / "out.json.gz")[:2] == (0, "")
    again = stepscope.load(tmp_path / "out.json.gz")
    for table in ("events", "device_events"):
        query = f"SELECT name, start_ns, duration_ns, step, phase FROM {table} ORDER BY ALL"
        assert select(again, query) == select(profile, query)
    assert again.ops(by_shape=True).rows == profile.ops(by_shape=True).rows


def test_perfetto_shows_steps_modules_and_lines(trace, tmp_path):
    events = perfetto_events(stepscope.load(trace), tmp_path)
    check_perfettos_rules(events)
    assert [each["name"] for each in events if each.get("cat") == "step"] == ["train 0", "train 1", "train 2"]
    backward = next(each["args"] for each in events if each.get("cat") == "kernel" and each["dur"] == 80)
    assert {"module": "Linear_0", "line": "model.py:20", "phase": "backward"}.items() <= backward.items()


def test_perfetto_can_draw_partial_overlaps_and_every_kernel_of_a_graph(tmp_path):
    host = [op("parent", 0, 100), op("first", 5, 70), op("second", 25, 70), call(70, 10, 1, "cudaGraphLaunch")]
    events = perfetto_events(load(tmp_path, host + [kernel(100 + 50 * n, 52, 1) for n in range(5)]), tmp_path)
    check_perfettos_rules(events)
    track = {each["name"]: each["tid"] for each in events if each["ph"] == "X"}
    assert track["parent"] == track["first"] != track["second"] == track["cudaGraphLaunch"]
    kernels = [each for each in events if each.get("cat") == "kernel"]
    assert [each["dur"] for each in kernels] == [52] * 5
    assert len({each["tid"] for each in kernels}) == 2
    assert sum(each["ph"] == "f" for each in events) == 5


@needs_traces
@pytest.mark.parametrize("name", ["tl-vllm-decode-fullgraph.json.gz", "tl-h100-bert.json.gz", "hta-sampled-2rank"])
def test_perfetto_of_public_traces(name, tmp_path):
    check_perfettos_rules(perfetto_events(stepscope.load(TRACES / "kineto" / name), tmp_path))


def test_speedscope(trace, tmp_path):
    stepscope.load(trace).export(tmp_path / "out.speedscope.json")
    document = json.loads((tmp_path / "out.speedscope.json").read_text())
    assert document["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    frames, stacks = document["shared"]["frames"], {}
    assert all(isinstance(frame["name"], str) and None not in frame.values() for frame in frames)
    for profile in document["profiles"]:
        assert (profile["type"], profile["unit"]) == ("sampled", "nanoseconds")
        assert profile["endValue"] - profile["startValue"] == sum(profile["weights"])
        stacks[profile["name"]] = {
            ";".join(frames[position]["name"] for position in sample): weight / US
            for sample, weight in zip(profile["samples"], profile["weights"], strict=True)
        }
    assert stacks["Rank 0: Python, in steps"] == {"step": 2100, "step;__getitem__": 300, "step;forward": 600}
    assert stacks["Rank 0: device work"] == {
        "forward;Linear_0;gemm": 90,
        "backward;Linear_0;gemm": 240,
        "optimizer;add": 60,
    }


def test_speedscope_of_annotations_alone_is_not_empty(tmp_path):
    load(tmp_path, [annotation("load", 0, 30)]).export(tmp_path / "out.speedscope.json")
    (profile,) = json.loads((tmp_path / "out.speedscope.json").read_text())["profiles"]
    assert profile["weights"] == [30 * US]


def test_parquet_of_every_table_or_of_one(trace, tmp_path):
    profile = stepscope.load(trace)
    profile.export(tmp_path / "all")
    for name, table in TABLES.items():
        written = pq.read_table(tmp_path / "all" / f"{name}.parquet")
        assert written.column_names == [column.name for column in table.columns]
        assert written.to_pylist() == profile.sql(f"FROM {name}").rows
    assert command("export", trace, "-o", tmp_path / "one.parquet", "--table", "steps").status == 0
    assert pq.read_table(tmp_path / "one.parquet")["step"].to_pylist() == [0, 1, 2]


def test_an_export_of_one_rank(tmp_path):
    for rank in (0, 1):
        write(tmp_path / f"{rank}.json", [op(f"on {rank}", 0, 1)], distributedInfo={"rank": rank})
    stepscope.load(tmp_path).export(tmp_path / "out.parquet", rank=1)
    assert pq.read_table(tmp_path / "out.parquet")["name"].to_pylist() == ["on 1"]


def test_the_format_flag_overrides_the_name(trace, tmp_path):
    assert command("export", trace, "-o", tmp_path / "out.json", "--format", "speedscope").status == 0
    assert "profiles" in json.loads((tmp_path / "out.json").read_text())


def test_an_export_never_replaces_the_capture_or_a_full_folder(tmp_path):
    trace = write(tmp_path / "trace.json", training())
    before = trace.read_bytes()
    (tmp_path / "link.json").symlink_to(trace)
    assert "part of the capture" in refusal("export", trace, "-o", trace)
    assert "part of the capture" in refusal("export", trace, "-o", tmp_path / "link.json")
    assert "part of the capture" in refusal("export", tmp_path, "-o", trace)
    assert "existing folder" in refusal("export", trace, "-o", tmp_path, "--format", "parquet")
    assert trace.read_bytes() == before


def test_an_export_does_not_become_a_rank_of_the_folder_it_came_from(tmp_path):
    write(tmp_path / "trace.json", training())
    assert "another folder" in refusal("export", tmp_path, "-o", tmp_path / "out.json")


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("out.txt", [], "perfetto, speedscope, parquet"),
        ("gone/out.json", [], "No such file"),
        ("out.parquet", ["--table", "kernel"], "device_events"),
        ("out.json", ["--table", "steps"], "Parquet only"),
    ],
)
def test_a_refused_export_leaves_nothing_behind(output, flags, cause, trace, tmp_path):
    assert cause in refusal("export", trace, "-o", tmp_path / output, *flags)
    assert not any(tmp_path.iterdir())
