"""Profiles that MXNet wrote: real ones, and made-up ones in the states that it leaves its file in."""

import codecs
import gzip
import json
import tracemalloc
from collections import Counter, defaultdict

import pytest

import stepscope
import support
from reading import made_traces
from reading.made_traces import US, select
from reading.terminal import TABLE_COMMANDS, command, refusal
from stepscope.ingest.formats import mxnet_profile
from stepscope.ingest.formats.mxnet_profile import read_profile

REAL = ("data-copy.json", "mnist-cnn-cpu.json.gz", "mnist-cnn-gpu.json.gz")
EPOCH = 1_559_672_137_000_000
THREAD = 17343844709549807314
CATEGORY_PID = 2**64 - 5
OPENING = '{\n    "traceEvents": [\n'
CLOSING = '\n\n    ],\n    "displayTimeUnit": "ms"\n}\n'


def event(name, category, phase, at, pid=CATEGORY_PID, tid=THREAD, extra=""):
    """As MXNet writes it, with nothing escaped."""
    fields = f'"name": "{name}",\n "cat": "{category}",\n "ph": "{phase}",\n "ts": {EPOCH + at},\n {extra}'
    return f'    {{\n {fields}"pid": {pid},\n "tid": {tid}\n    }}\n'


def process(name, pid):
    return f'{{\n "ph": "M",\n "args": {{\n "name": "{name}"\n }},\n "pid": {pid},\n "name": "process_name"\n }}'


def span(name, category, phases, start, end, **place):
    return [event(name, category, phases[0], start, **place), event(name, category, phases[1], end, **place)]


def task(name, domain, start, end):
    return span(name, domain, "be", start, end, extra=f'"id": {THREAD},\n')


def operator(name, start, end, pid=0, category="operator"):
    return span(name, category, "BE", start, end, pid=pid) + task(name, category, start + 1, end - 1)


def reading(name, domain, at, value):
    return [event(name, domain, "C", at, extra=f'"args": {{ "{name}": {value} }},\n')]


def text_of(events):
    return OPENING + ",".join([process("cpu/0", 0), process("gpu/0", 32), *events]) + CLOSING


def load(folder, content):
    (path := folder / "profile.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return stepscope.load(path)


def operators(profile):
    return {row["name"]: (row["calls"], row["total_cpu_ns"] // US) for row in profile.ops().rows}


def losses(profile):
    return {code: count for code, count in support.warning_counts(profile.ops()).items() if code != "mxnet_profile"}


TWO_OPERATORS = operator("dot", 0, 100) + operator("relu", 200, 230, pid=32)
THEIR_FIGURES = {"dot": (1, 100), "relu": (1, 30)}


@support.needs_traces
@pytest.mark.parametrize("name", REAL)
def test_a_real_profile_gives_the_figures_that_plain_json_does(name):
    path = support.TRACES / "mxnet" / name
    events = json.loads(gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes())
    events = events["traceEvents"]
    devices = {each["pid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    calls, time, placed, api, values = Counter(), Counter(), Counter(), Counter(), defaultdict(list)
    for each in events:
        if each["ph"] in "BE":
            calls[each["name"]] += each["ph"] == "B"
            time[each["name"]] += each["ts"] if each["ph"] == "E" else -each["ts"]
            placed[devices[each["pid"]], str(each["tid"])] += each["ph"] == "B"
        elif each["ph"] in "be" and each["cat"] == "MXNET_C_API":
            api[each["name"]] += US * (each["ts"] if each["ph"] == "e" else -each["ts"])
        elif each["ph"] == "C":
            values[each["cat"], each["name"]].append(each["args"][each["name"]])

    profile = stepscope.load(path)
    assert operators(profile) == {name: (calls[name], time[name]) for name in calls}
    on_threads = select(profile, "SELECT pid, tid, count(*) FROM events JOIN threads USING (thread) GROUP BY ALL")
    assert {(pid, tid): count for pid, tid, count in on_threads} == placed
    query = "SELECT name, sum(duration_ns)::BIGINT FROM annotations WHERE domain = 'MXNET_C_API' GROUP BY 1"
    assert dict(select(profile, query)) == api
    query = "SELECT domain, name, count(*), max(value), sum(value) FROM counters GROUP BY ALL"
    assert set(select(profile, query)) == {(*key, len(each), max(each), sum(each)) for key, each in values.items()}
    assert losses(profile) == {}


@support.needs_traces
def test_every_command_reads_a_folder_of_real_profiles(tmp_path):
    folder = support.TRACES / "mxnet"
    for name in ("summary", *TABLE_COMMANDS):
        status, _, err = command(name, folder)
        assert status == 0 and "An MXNet profile has no steps" in err
    assert command("export", folder / REAL[2], "-o", tmp_path / "timeline.json").status == 0
    assert operators(stepscope.load(tmp_path / "timeline.json"))["Convolution"] == (2, 712)


def test_each_kind_of_record_lands_in_its_table(tmp_path):
    events = [
        *TWO_OPERATORS,
        *operator("Sigmoid::pure_python", 300, 340, category="Custom Operator"),
        *task("load", "data", 10, 50),
        *task("decode", "data", 40, 90),
        *span("epoch", "train,frame", "()", 0, 400),
        *span("save", "event", "BE", 60, 70),
        event("warm", "train,instant_marker", "n", 80, extra='"s": "p",\n'),
        *reading("queued", "data", 5, '"3"'),
        *reading("queued", "data", 6, 2**64 - 2),
        *reading("Memory: gpu/0", "Device Storage", 7, 4096),
    ]
    profile = load(tmp_path, text_of(events))
    assert operators(profile) == THEIR_FIGURES | {"Sigmoid::pure_python": (1, 40)}
    assert select(profile, "SELECT pid, tid FROM events JOIN threads USING (thread) WHERE name = 'relu'") == [
        ("gpu/0", str(THREAD))
    ]
    assert select(profile, "SELECT kind, name, domain, duration_ns // 1000 FROM annotations ORDER BY start_ns") == [
        ("task", "epoch", "train", 400),
        ("task", "load", "data", 40),
        ("task", "decode", "data", 50),
        ("task", "save", None, 10),
        ("mark", "warm", "train", 0),
    ]
    assert select(profile, "SELECT time_ns, name, domain, value FROM counters ORDER BY 1") == [
        ((EPOCH + 5) * US, "queued", "data", 3),
        ((EPOCH + 6) * US, "queued", "data", -2),
        ((EPOCH + 7) * US, "Memory: gpu/0", "Device Storage", 4096),
    ]
    assert losses(profile) == {}


def test_a_profile_with_no_operators_is_read_and_an_empty_one_refused(tmp_path):
    profile = load(tmp_path, text_of(task("load", "data", 0, 500)))
    assert profile.summary()["total_ns"] == 500 * US
    assert "500 us in all" in command("summary", tmp_path / "profile.json").out
    (tmp_path / "empty.json").write_text(text_of([]))
    assert "the MXNet profile has no whole and readable operator" in refusal("summary", tmp_path / "empty.json")


WHOLE = text_of(TWO_OPERATORS)
FORMS = {
    "gzip": gzip.compress(WHOLE.encode()),
    "saved on Windows": codecs.BOM_UTF8 + WHOLE.replace("\n", "\r\n").encode(),
    "minified with sorted keys": json.dumps(json.loads(WHOLE), separators=(",", ":"), sort_keys=True),
    "saved again with doubles": json.dumps(json.loads(WHOLE, parse_int=float)),
    "a bare array": json.dumps(json.loads(WHOLE)["traceEvents"]),
    "a second dump, which names no devices": OPENING + "," + ",".join(TWO_OPERATORS) + CLOSING,
    "a second file in continuous mode": "," + ",".join(TWO_OPERATORS) + CLOSING,
    "continued after its end": text_of(TWO_OPERATORS[:4]) + "," + ",".join(TWO_OPERATORS[4:]) + CLOSING,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_json_around_the_events_does_not_matter(tmp_path, form):
    profile = load(tmp_path, FORMS[form])
    assert (operators(profile), losses(profile)) == (THEIR_FIGURES, {})


def test_a_folder_may_mix_mxnet_and_torch_traces_whatever_their_names_say(tmp_path):
    (tmp_path / "a.pt.trace.json").write_text(WHOLE)
    lookalike = made_traces.op("aten::mm", 0, 10, name_of_device="cpu/0") | {"args": {"name": "cpu/0"}}
    made_traces.write(tmp_path / "profile.json", [lookalike])
    assert operators(stepscope.load(tmp_path)) == THEIR_FIGURES | {"aten::mm": (1, 10)}


def test_a_file_that_continuous_mode_left_open_loses_nothing(tmp_path):
    profile = load(tmp_path, text_of(TWO_OPERATORS[:6]).removesuffix(CLOSING))
    assert (operators(profile), losses(profile)) == (THEIR_FIGURES, {"truncated": 1})
    assert "no closing bracket" in str(profile.ops()["warnings"])


def test_a_file_cut_anywhere_keeps_the_operators_that_ended_before_the_cut(tmp_path):
    ends = [WHOLE.index(TWO_OPERATORS[at]) + len(TWO_OPERATORS[at].rstrip()) for at in (1, 5)]
    for length in range(ends[0], WHOLE.rindex("]")):
        (tmp_path / "cut.json").write_text(WHOLE[:length])
        recording = read_profile(tmp_path / "cut.json")
        assert len(recording.events) == sum(end <= length for end in ends)
        assert {notice.code for notice in recording.notices} - {"unmatched_begins"} == {"mxnet_profile", "truncated"}


def test_a_cut_gzip_stream_is_salvaged(tmp_path):
    packed = gzip.compress(
        text_of([each for at in range(500) for each in operator("dot", 9 * at, 9 * at + 5)]).encode()
    )
    profile = load(tmp_path, packed[: len(packed) // 2])
    assert 100 < operators(profile)["dot"][0] < 500
    assert "gzip stream is cut short" in str(profile.ops()["warnings"])


@pytest.mark.parametrize("name", ['say "hi"', "C:\\data\\x", "two\nlines", 'a", "b', "x}, {y]", "größe"])
def test_names_that_were_not_escaped_come_back_as_they_were(tmp_path, name):
    events = [process(name, CATEGORY_PID), *task(name, name, 0, 10), *TWO_OPERATORS, *reading(name, name, 5, 7)]
    profile = load(tmp_path, text_of(events))
    assert select(profile, "SELECT name, domain FROM annotations") == [(name, name)]
    assert select(profile, "SELECT name, domain, value FROM counters") == [(name, name, 7)]
    assert losses(profile) == ({} if name in ("größe", "x}, {y]") else {"repaired_events": 4})


def test_a_name_that_was_cut_inside_a_character_is_kept(tmp_path):
    profile = load(tmp_path, text_of(operator("größ", 0, 10)).encode().replace("ß".encode(), b"\xc3"))
    assert (operators(profile), losses(profile)) == ({"grö\ufffd": (1, 10)}, {"repaired_events": 4})


def test_what_cannot_be_used_is_counted(tmp_path):
    events = [
        event("never ends", "operator", "B", 0, pid=0),
        event("never ends", "data", "b", 0),
        event("never began", "operator", "E", 5, pid=0),
        *span("backwards", "operator", "BE", 9, 8, pid=0),
        '{"name": "dot", "ts": ???}',
        event("no value", "data", "C", 0),
        event("flow", "data", "s", 0),
        *TWO_OPERATORS,
    ]
    profile = load(tmp_path, text_of(events))
    assert operators(profile) == THEIR_FIGURES
    assert losses(profile) == {
        "unmatched_begins": 2,
        "unmatched_ends": 1,
        "negative_durations": 1,
        "unreadable_events": 2,
        "unknown_categories": 1,
    }


def test_text_without_events_is_refused_before_it_fills_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(mxnet_profile, "MAX_EVENT_BYTES", 1 << 20)
    (tmp_path / "profile.json").write_text(OPENING + process("cpu/0", 0) + " " * (3 << 20))
    assert "1 MiB pass without an event ending" in refusal("ops", tmp_path / "profile.json")


def test_a_file_of_many_blocks_is_read_whole_in_far_less_memory_than_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(mxnet_profile, "_BLOCK_BYTES", 16 << 10)
    path = tmp_path / "profile.json"
    path.write_text(text_of([each for at in range(10_000) for each in operator("dot", 9 * at, 9 * at + 5)]))
    tracemalloc.start()
    try:
        recording = read_profile(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (recording.events.end - recording.events.start).tolist() == [5 * US] * 10_000
    assert peak < path.stat().st_size / 4
