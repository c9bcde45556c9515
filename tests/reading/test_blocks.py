"""A trace is read in blocks and batches, whose sizes must change nothing."""

import gzip
import json

import pytest

import stepscope
from reading.long_traces import STEPS, trace_text
from stepscope.ingest.formats.kineto import stream
from stepscope.store.schema import TABLES
from support import warning_counts


def many_objects(count):
    return json.dumps([{"ph": "X", "cat": "cpu_op", "name": "decoy", "ts": 1, "dur": 1}] * count).encode()


# Each with the warnings that it should bring.
VARIANTS = {
    "sound": (lambda text: text, {}),
    "gzip": (gzip.compress, {}),
    "cut": (lambda text: text[: text.index(b'"ProfilerStep#200"')], {"truncated": 1}),
    "bare quotes": (lambda text: text.replace(b"aten::op10", b'say "hi"'), {"repaired_events": STEPS // 11}),
    "bad times": (lambda text: text.replace(b'"dur": 90', b'"dur": "soon"', 150), {"unreadable_events": 150}),
    "false boundaries in names": (lambda text: text.replace(b'"kernel1"', b'"kernel}, {"'), {}),
    "objects inside an event": (
        lambda text: text.replace(b'"correlation": 150}', b'"correlation": 150, "x": %s}' % many_objects(900)),
        {},
    ),
    "objects after the events": (lambda text: text[:-1] + b', "x": %s}' % many_objects(900), {}),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Every table of a trace, read afresh."""

    def tables(content, block_bytes=1 << 24, batch_events=1 << 16):
        monkeypatch.setattr(stream, "_BLOCK_BYTES", block_bytes)
        monkeypatch.setattr(stream, "_EVENTS_IN_A_BATCH", batch_events)
        (path := tmp_path / f"{block_bytes}-{batch_events}" / "trace.json").parent.mkdir()
        path.write_bytes(content)
        profile = stepscope.load(path)
        return {table: profile.sql(f"FROM {table} ORDER BY ALL")["rows"] for table in TABLES}

    return tables


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow(keep=2)
def test_tables_depend_on_neither_blocks_nor_batches(read, variant):
    change, warnings = VARIANTS[variant]
    content = change(trace_text())
    at_once = read(content)
    assert warning_counts(at_once) == warnings
    assert len(at_once["steps"]) == (200 if variant == "cut" else STEPS)
    assert read(content, block_bytes=1500, batch_events=37) == at_once


@pytest.mark.parametrize(("between", "warnings"), [(b'], "x": [', {}), (b"], ", {"truncated": 1})])
def test_events_after_the_array_count_as_lost_only_if_the_json_is_broken(read, between, warnings):
    assert warning_counts(read(trace_text(3).replace(b"},\n", b"}" + between, 1))) == warnings


def test_sound_events_take_no_python_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "usual_form", None)
    (tmp_path / "trace.json").write_bytes(trace_text())
    assert stepscope.load(tmp_path / "trace.json").sql("SELECT count(*) AS n FROM device_events").rows == [{"n": STEPS}]
