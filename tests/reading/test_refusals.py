"""Input that cannot be read ends in exit status 2 and one line that names the cause."""

import gzip
import json
import os

import pytest

import stepscope
from reading.made_traces import op, write
from reading.terminal import refusal
from stepscope.contract import layout
from stepscope.ingest import files
from stepscope.ingest.derive import nesting
from stepscope.ingest.formats.kineto import stream


def run_folder(folder, manifest):
    (folder / layout.PROCESSES).mkdir(parents=True)
    (folder / layout.MANIFEST).write_text(manifest)
    return folder


def test_a_missing_path(tmp_path):
    assert "gone.json: no such file" in refusal("summary", tmp_path / "gone.json")
    with pytest.raises(stepscope.StepscopeError, match="no such file"):
        stepscope.load(tmp_path / "gone.json")


def test_a_path_with_a_line_break_still_gives_one_line(tmp_path):
    assert "no such file" in refusal("summary", tmp_path / "a\nb.json")


def test_a_folder_without_traces(tmp_path):
    assert "the folder is empty" in refusal("summary", tmp_path)
    (tmp_path / "notes.txt").touch()
    assert "no .json or .json.gz traces" in refusal("summary", tmp_path)


def test_a_named_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "trace.json")
    assert "not a regular file" in refusal("summary", tmp_path / "trace.json")


def test_a_newer_run_folder(tmp_path):
    newer = layout.FORMAT_VERSION + 1
    line = refusal("summary", run_folder(tmp_path, json.dumps({"format": layout.FORMAT, "format_version": newer})))
    assert f"version is {newer}" in line and "upgrade" in line


@pytest.mark.parametrize("manifest", ["", "{", "[]", '{"format": "other", "format_version": 1}'])
def test_a_broken_manifest(manifest, tmp_path):
    assert "manifest" in refusal("summary", run_folder(tmp_path, manifest))


def test_a_folder_of_runs_suggests_one(tmp_path):
    run_folder(tmp_path / "train-1", "{}")
    assert "train-1" in refusal("summary", tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"SQLite format 3\0" + bytes(100), "the database is damaged"),
        (b"\x80\x04\x95pickle", "the pickle is cut short"),
        (b"[[1, 2, 3]]", "not a raw memory timeline"),
        (b"[[null, 2, 3, 4]]", "not a raw memory timeline"),
        (b" \n", "not a torch.profiler trace"),
        (b'{"traceEvents": null}', "no traceEvents"),
        (b'{"traceEvents": [1, 2, 3]}', "readable"),
        (b'{"traceEvents": [{"ph": "M", "name": "process_name"}]}', "none of its 1 events"),
        (b'{"traceEvents": [{"ph": "X", "na', "cut short"),
        (b"\x1f\x8b\x08", "gzip"),
        (gzip.compress(b"{}", mtime=0)[:10] + b"\xff" * 50, "gzip"),
    ],
)
def test_a_file_that_is_no_trace(content, cause, tmp_path):
    (tmp_path / "file.json").write_bytes(content)
    line = refusal("summary", tmp_path / "file.json")
    assert "file.json" in line and cause in line


def test_a_file_over_the_size_limit_is_refused_unread(tmp_path):
    path = write(tmp_path / "trace.json", [op("a", 0, 1)])
    os.truncate(path, files.MAX_BYTES + 1)  # sparse, so it takes no room
    read = []
    with pytest.raises(stepscope.StepscopeError, match=f"{files.MAX_BYTES >> 30} GiB, the limit"):
        stepscope.load(path, on_progress=lambda done, total: read.append(done))
    assert not any(read)


def test_gzip_that_inflates_past_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(json.dumps([op("a", 0, 1)] * 40_000).encode()))
    assert "the limit for one such file" in refusal("summary", tmp_path / "trace.json.gz")


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b'{"notes": "', b"x"), (b'{"traceEvents": [{"name": "', b"x"), (b'{"traceEvents": [', b" ")],
    ids=["metadata", "label", "white space"],
)
def test_a_value_without_end_is_refused_early(start, filler, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_VALUE_BYTES", 1 << 20)
    (tmp_path / "trace.json").write_bytes(start + filler * (16 << 20))
    read = []
    with pytest.raises(stepscope.StepscopeError, match=r"1 MiB .* the limit"):
        stepscope.load(tmp_path / "trace.json", on_progress=lambda done, total: read.append(done / total))
    assert max(read) < 0.5


@pytest.mark.parametrize("key", ["Input Dims", "unread"])
def test_json_nested_too_deeply(key, tmp_path):
    events = json.dumps([op("a", 0, 1, **{key: "deep"}), op("b", 2, 1)])
    (tmp_path / "trace.json").write_text(events.replace('"deep"', "[" * 200_000 + "]" * 200_000))
    assert "nested too deeply" in refusal("ops", tmp_path / "trace.json")


def test_events_nested_too_deeply(tmp_path):
    def nested(depth):
        return write(tmp_path / f"{depth}.json", [op(f"f{at % 2}", at, 2 * (depth - at)) for at in range(depth)])

    assert sum(row["calls"] for row in stepscope.load(nested(5000)).ops().rows) == 5000
    assert f"nested over {nesting.MAX_DEPTH:,} deep" in refusal("ops", nested(nesting.MAX_DEPTH + 1))


def test_too_many_unreadable_events(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_UNREADABLE", 10)
    (tmp_path / "trace.json").write_text("[" + '{"ph": ?},' * 20 + json.dumps(op("a", 0, 1)) + "]")
    assert "over 10 of its events are unreadable" in refusal("ops", tmp_path / "trace.json")


def test_an_error_line_does_not_steer_the_terminal(tmp_path):
    path = write(tmp_path / "trace.json", [op("\x1b[2J", 0, 1)])
    assert refusal("sql", path, "SELECT name::INT FROM events").rstrip().isprintable()
