"""Damage and odd content, wherever they fall among the blocks in which a trace is read."""

import gzip
import json
import zlib

import pytest

import stepscope
from reading.made_traces import US, kernel, load, op, ops_by_name, read_trace, select, write
from stepscope.ingest.formats.kineto import stream
from support import warning_counts

HEAD = b'{"schemaVersion": 1, "traceEvents": [\n'
TAIL = b'\n], "baseTimeNanoseconds": 7000, "distributedInfo": {"rank": 3, "note": [{"a": 1}, {"b": 2}]}}'


def event(number, name=b"plain", args=b""):
    """Laid out as torch does it, so that a name can hold bytes that no JSON writer would emit."""
    return (
        b'  {\n    "ph": "X", "cat": "cpu_op", "name": "%s", "pid": 1, "tid": 1,\n    "ts": %d.001, "dur": 5.002,\n'
        b'    "args": {\n      %s"External id": %d\n    }\n  }' % (name, 10 * number, args, number)
    )


def trace(events):
    return HEAD + b",\n".join(events) + TAIL


def read(folder, data):
    (folder / "trace.json").unlink(missing_ok=True)  # overwriting would wait for the disk
    (folder / "trace.json").write_bytes(data)
    recording = read_trace(folder / "trace.json")
    names = list(recording.names)
    notices = {notice.code: notice.occurrences for notice in recording.notices}
    return recording, [names[code] for code in recording.events.code], notices


# What is written as a name and as an argument, the name that is read, and whether that takes a repair.
ODDITIES = {
    "bare quotes": (b'say "hi" now', b"", 'say "hi" now', True),
    "one bare quote": (b'5" disk', b"", '5" disk', True),
    "bare quote at the end": (b'say "hi"', b"", 'say "hi"', True),
    "a dict as a label": (b'{"lr": 0.1, "tag": "a"}', b"", '{"lr": 0.1, "tag": "a"}', True),
    "an escaped boundary in a label": (rb"a},{\"ph\": 1", b"", 'a},{"ph": 1', False),
    "a label that ends like a boundary": (b"a},{", b"", "a},{", False),
    "a label like the end of the events": (b"a}]}", b"", "a}]}", False),
    "a bad byte": (b"bad\xffbyte", b"", "bad\ufffdbyte", True),
    "a line break": (b"two\nlines", b"", "two\nlines", True),
    "wide characters": ("前向き🔥".encode() * 20, b"", "前向き🔥" * 20, False),
    "objects in an argument": (b"odd", b'"list": [{"ph": "X"},{"name": "b"}], ', "odd", False),
    "an infinite argument": (b"odd", b'"blocks per SM": inf, ', "odd", True),
    "bare quotes in an argument": (b"odd", b'"Call stack": "eval("x")", ', "odd", True),
    "an argument of the wrong type": (b"odd", b'"correlation": [1], ', "odd", True),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_event_is_kept_wherever_a_block_ends(oddity, tmp_path, monkeypatch):
    written, args, name, repaired = ODDITIES[oddity]
    data = trace([event(0), event(1, written, args), event(2), event(3, written, args)])
    for block in range(8, len(data) + 1, 7):
        monkeypatch.setattr(stream, "_BLOCK_BYTES", block)
        recording, names, notices = read(tmp_path, data)
        assert names == ["plain", name, "plain", name], f"in blocks of {block}"
        assert notices == ({"repaired_events": 2} if repaired else {}), f"in blocks of {block}"
        assert recording.events.start.tolist() == [7001, 17001, 27001, 37001]
        assert recording.process.rank == 3


def test_oddities_spread_over_a_trace_of_many_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 1 << 18)
    odd = list(ODDITIES.values()) * 40
    plain = [(b"plain", b"", "plain", False)] * 12
    cases = [case for each in odd for case in (each, *plain)]
    data = trace([event(number, written, args) for number, (written, args, _, _) in enumerate(cases)])
    assert len(data) > 4 * stream._BLOCK_BYTES
    (tmp_path / "trace.json").write_bytes(data)
    profile = stepscope.load(tmp_path / "trace.json")
    assert select(profile, "SELECT name, start_ns, duration_ns, rank FROM events ORDER BY id") == [
        (name, 7001 + 10 * US * number, 5002, 3) for number, (_, _, name, _) in enumerate(cases)
    ]
    assert warning_counts(profile.ops()) == {"repaired_events": sum(repaired for *_, repaired in odd)}


def test_a_cut_at_any_byte_keeps_every_whole_event(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 256)
    events = [event(0), event(1, "é🔥".encode()), event(2, b"odd", b'"Input Dims": [[1], []], '), event(3)]
    data = trace(events)
    ends = [data.index(each) + len(each) for each in events]
    for cut in range(len(data) - len(TAIL) + 2):
        if whole := sum(end <= cut for end in ends):
            _, names, notices = read(tmp_path, data[:cut])
            assert (len(names), notices) == (whole, {"truncated": 1}), data[:cut]
        else:
            with pytest.raises(stepscope.StepscopeError):
                read(tmp_path, data[:cut])


def test_a_cut_after_the_events_loses_none(tmp_path):
    data = trace([event(0), event(1)])
    for cut in range(len(data) - len(TAIL) + 2, len(data)):
        assert read(tmp_path, data[:cut])[1] == ["plain", "plain"]


@pytest.mark.parametrize("share", [0.1, 0.35, 0.7, 0.99])
def test_a_cut_gzip_keeps_every_event_that_inflates(share, tmp_path):
    packed = gzip.compress(trace([event(number) for number in range(6000)]))
    cut = packed[: int(share * len(packed))]
    _, names, notices = read(tmp_path, cut)
    assert len(names) == zlib.decompressobj(wbits=31).decompress(cut).count(b"}\n  }")
    assert notices == {"truncated": 1}


def test_a_wrong_gzip_checksum_is_reported(tmp_path):
    packed = bytearray(gzip.compress(trace([event(0), event(1)])))
    packed[-6] ^= 0xFF
    assert read(tmp_path, packed)[1:] == (["plain", "plain"], {"damaged_gzip": 1})


def test_gzip_in_several_members(tmp_path):
    data = trace([event(0), event(1)])
    assert read(tmp_path, gzip.compress(data[:99]) + gzip.compress(data[99:]))[1:] == (["plain", "plain"], {})


def test_a_tail_of_zeros_as_after_a_crash(tmp_path):
    data = trace([event(0), event(1), event(2)])
    assert read(tmp_path, data[: -len(TAIL) - 30] + bytes(4096))[1:] == (["plain", "plain"], {"truncated": 1})


def test_an_event_beyond_repair_costs_only_itself(tmp_path):
    data = trace([event(0), b'{"ph": "X", "ts": ?!, "args": {}}', event(2)])
    assert read(tmp_path, data)[1:] == (["plain", "plain"], {"unreadable_events": 1})


def test_an_event_and_metadata_larger_than_a_block(tmp_path):
    long = "k" * 700_000
    profile = load(tmp_path, [op("a", 0, 1), op(long, 2, 1), op("b", 4, 1)], notes=long, distributedInfo={"rank": 2})
    assert select(profile, "SELECT length(name), rank FROM events ORDER BY id") == [(1, 2), (700_000, 2), (1, 2)]


@pytest.mark.parametrize("time", [None, "soon", 1e300, float("nan"), float("inf"), [1]])
@pytest.mark.parametrize("field", ["ts", "dur"])
def test_an_event_without_a_usable_time_is_counted_and_left_out(field, time, tmp_path):
    data = json.dumps({"traceEvents": [op("a", 0, 1), op("lost", 2, 1) | {field: time}, op("b", 4, 1)]})
    _, names, notices = read(tmp_path, data.encode())
    assert (names, notices["unreadable_events"]) == (["a", "b"], 1)


def test_events_of_an_unknown_category_are_counted_and_named(tmp_path):
    result = load(tmp_path, [op("a", 0, 1), kernel(0, 5, category="tpu_op"), kernel(9, 5, category="tpu_op")]).ops()
    (warning,) = result.warnings
    assert (warning["code"], warning["count"]) == ("unknown_categories", 2)
    assert "tpu_op" in warning["message"]


def test_one_bad_file_does_not_spoil_a_folder(tmp_path):
    write(tmp_path / "rank0.json", [op("a", 0, 1)])
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    profile = stepscope.load(tmp_path)
    assert list(ops_by_name(profile)) == ["a"]
    (warning,) = profile.ops().warnings
    assert warning["code"] == "file_skipped" and "config.json" in warning["message"]


@pytest.mark.parametrize("label", ['[{"a": 1},{"b": 2}]', '{"x": [{"a": 1}], "y": 2}', 'got [{"a": 1}]}'])
def test_a_label_that_holds_json_costs_no_other_event(label, tmp_path):
    _, names, notices = read(tmp_path, trace([event(0), event(1, label.encode()), event(2), event(3)]))
    assert (names, notices) == (["plain", label, "plain", "plain"], {"repaired_events": 1})


def test_a_broken_event_with_a_list_of_objects_costs_no_other_event(tmp_path):
    broken = event(1, b"odd", b'"rate": inf, "list": [{"a": 1}], ')
    assert read(tmp_path, trace([event(0), broken, event(2), event(3)]))[1] == ["plain", "odd", "plain", "plain"]


def test_a_cut_after_a_list_of_objects_is_still_called_a_cut(tmp_path):
    data = trace([event(0), event(1, b"odd", b'"list": [{"a": 1}], ')])
    assert "truncated" in read(tmp_path, data[: data.index(b"}], ") + 7])[2]
