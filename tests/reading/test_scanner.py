"""The scanner is C, and reads other people's files. It must agree with Python's JSON, and stay inside its text."""

import ctypes
import json
import mmap
import random
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.ingest.formats.chrome_trace import UNREADABLE
from stepscope.ingest.formats.kineto import scanner
from stepscope.ingest.formats.kineto.events import ARGUMENT_FIELDS, EVENT_FIELDS
from stepscope.ingest.formats.kineto.repair import usual_form
from stepscope.ingest.formats.kineto.scanner import Batch, Layout

LAYOUT = Layout(EVENT_FIELDS, ARGUMENT_FIELDS)
EVENT = (
    '{ "ph": "X", "cat": "cpu_op", "name": "é\\u00e9\\ud83d\\ude00😀\\n\\"", "pid": 7, "tid": "main",\n\t'
    '"ts": 1716423323884257.814, "dur": 0.5, "other": [true, false, null, -1.5e+3, {"a": {}}, []],\r\n'
    ' "args": {"External id": -12, "Input Dims": [[2, 30], []]}}'
).encode()
SEPARATORS = ", \n\r\t"
SEEDED = settings(derandomize=True, deadline=None, database=None)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


def scanned(text, rows=4):
    batch = Batch(LAYOUT, rows)
    return batch, batch.scan(text)


def fields(batch, column, row=0):
    return [json.loads(text) if text else None for text in batch.texts(column)[batch[column][row]].split(b"\0")]


def test_an_event_worked_by_hand():
    batch, end = scanned(b" ,\n" + EVENT + b",{}]")
    assert (len(batch), end) == (2, len(EVENT) + 6)
    assert fields(batch, "identity") == ["X", "cpu_op", 'éé😀😀\n"', 7, "main"]
    assert fields(batch, "inputs") == [[[2, 30], []], None, None, None, None, None]
    assert fields(batch, "identity", row=1) == [None] * 5
    assert batch["start"].tolist() == [1716423323884257814, UNREADABLE]
    assert [batch[column].tolist() for column in ("length", "external_id", "node")] == [
        [500, UNREADABLE],
        [-12, -1],
        [0, 0],
    ]


@SEEDED
@given(VALUES, VALUES, st.booleans(), st.sampled_from([None, 1, "\t"]))
def test_any_value_is_kept_or_passed_over(kept, other, is_ascii, indent):
    text = json.dumps({"x": other, "args": {"grid": kept, "bytes": 5}}, ensure_ascii=is_ascii, indent=indent).encode()
    batch, end = scanned(text)
    assert (end, fields(batch, "geometry")[0], batch["bytes"][0]) == (len(text), kept, 5)


@SEEDED
@given(st.from_regex(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,6})?", fullmatch=True))
def test_times_are_exact(time):
    batch, _ = scanned(f'{{"ts": {time}, "dur": "{time}"}}'.encode())
    assert batch["start"][0] == batch["length"][0] == round(Decimal(time) * 1000)


@pytest.mark.parametrize(
    ("time", "nanoseconds"),
    [
        ("1e15", 10**18),
        ("2.5E-2", 25),
        ("4e15", UNREADABLE),
        ("9" * 400, UNREADABLE),
        ("true", UNREADABLE),
        ('"nan"', UNREADABLE),
    ],
)
def test_an_unusual_time_is_left_to_python_which_rewrites_it(time, nanoseconds):
    event = f'{{"ts": {time}}}'.encode()
    assert scanned(event)[1] == 0
    assert scanned(usual_form(event))[0]["start"].tolist() == [nanoseconds]


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63), -(2**63) - 1, 2**63, 2**64 + 5, 10**25])
def test_an_integer_is_exact_or_not_taken(number):
    batch, _ = scanned(b'{"args": {"bytes": %d}}' % number)
    assert batch["bytes"].tolist() == ([number] if -(2**63) <= number < 2**63 else [])


def test_what_other_tools_write_needs_no_python():
    text = '{"µs": 1, "\\u00b5\\/": 2, "args": {"bytes": 5.0, "Bytes": "-6", "Addr": 18446744073709551615}}'.encode()
    batch, end = scanned(text)
    assert (end, [batch[column][0] for column in ("bytes", "allocation", "address")]) == (len(text), [5, -6, -1])
    assert [scanned(b'{"args": {%s}}' % each)[1] for each in (b'"bytes": 5.05', b'"\\u0062ytes": 5')] == [0, 0]


def test_what_is_nested_too_deeply_is_not_taken():
    assert [len(scanned(b'{"x": %s%s}' % (b"[" * depth, b"]" * depth))[0]) for depth in (64, 65, 10**6)] == [1, 0, 0]


@pytest.mark.parametrize(("count", "name_bytes"), [(50_000, 1), (40, 1 << 19), (2, 9 << 20)])
def test_a_batch_fills_with_texts_and_loses_none(count, name_bytes):
    names, found = [f"{number}".rjust(name_bytes, "x") for number in range(count)], []
    batch = Batch(LAYOUT, 1 << 16)

    def take():
        texts = batch.texts("identity")
        found.extend(texts[code].split(b"\0")[2][1:-1].decode() for code in batch["identity"])
        batch.clear()

    for name in names:
        while not batch.scan(b'{"name": "%s"}' % name.encode()):
            assert batch.is_full and batch
            take()
    assert found
    take()
    assert found == names


@pytest.fixture
def at_a_cliff():
    """Scan a text that ends at memory which cannot be read, so that one byte too far is a crash."""
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    cliff = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(cliff), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    batch = Batch(LAYOUT, 1 << 16)
    batch.scan(b"")

    def scan(text):
        memory[mmap.PAGESIZE - len(text) : mmap.PAGESIZE] = text
        return scanner._library().scan(LAYOUT.native, batch._native, ctypes.c_char_p(cliff - len(text)), 0, len(text))

    return scan


def test_no_part_of_an_event_is_taken_and_nothing_past_it_is_read(at_a_cliff):
    assert [at_a_cliff(EVENT[:length]) for length in range(len(EVENT) + 1)] == [0] * len(EVENT) + [len(EVENT)]


def test_whatever_is_taken_of_a_damaged_event_is_valid(at_a_cliff):
    chance, taken = random.Random(0), 0
    for _ in range(20_000):
        text = bytearray(EVENT)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text[at : at + chance.randint(0, 2)] = chance.choices(
                b'{}[]",:\\u0-.e \0\x1f\x80\xc0\xed\xf4' + EVENT, k=chance.randint(0, 2)
            )
        if end := at_a_cliff(bytes(text)):
            taken += 1
            events = json.loads(f"[{text[:end].decode().lstrip(SEPARATORS)}]", parse_constant=pytest.fail)
            json.dumps(events, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
    assert 2000 < taken < 18_000
