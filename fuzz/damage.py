"""Damages a file in place: its bytes, or with knowledge of its format."""

import contextlib
import gzip
import json
import pickle
import sqlite3
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from fuzz.values import NUMBERS, TEXTS, mutate, nearby, shifted
from stepscope.contract.layout import RING_ENTRY
from stepscope.ingest.formats.memory_snapshot import load_plain_data

_SHARE_OF_BYTE_DAMAGE = 0.3
_RING_FIELD_BITS = (63, 32, 32, 32, 16, 8, 8)


class Changes(NamedTuple):
    """Gentle ones keep every type, so that many of them reach the analyses together."""

    number: int
    are_gentle: bool


def damage(file: Path, random: Random) -> None:
    if is_packed := file.suffix == ".gz" and random.random() < 0.9:
        file.write_bytes(gzip.decompress(file.read_bytes()))
    content, gently = file.read_bytes(), random.random() < 0.4
    changes = Changes(random.choice((5, 15, 40) if gently else (1, 1, 2, 3, 6)), gently)
    by_format = next((change for start, change in _BY_FIRST_BYTES.items() if content.startswith(start)), None)
    if by_format is None or (not gently and random.random() < _SHARE_OF_BYTE_DAMAGE):
        for _ in range(changes.number):
            content = _damaged_bytes(content, random)
        file.write_bytes(content)
    else:
        (_json_lines if file.suffix == ".jsonl" else by_format)(file, random, changes)
    if is_packed:
        file.write_bytes(gzip.compress(file.read_bytes(), 1, mtime=0))


def _damaged_bytes(content: bytes, random: Random) -> bytes:
    at, length = random.randrange(len(content) + 1), random.choice((1, 1, 1, 2, 8, 64, 512))
    elsewhere = random.randrange(len(content) + 1)
    if random.random() < 0.1:
        return content[:at]
    token = random.choice((b'"', b"{", b"}", b"[", b"]", b",", b"\\", b"\n", b"-", b"9", b"e99", b"[" * 3000))
    fillings = (b"", random.randbytes(length), bytes(length), b"\xff" * length, content[elsewhere : elsewhere + length])
    return content[:at] + random.choice((*fillings, token)) + content[at + random.choice((0, length, length)) :]


def _mutated(data: Any, random: Random, changes: Changes) -> Any:
    for _ in range(changes.number):
        data = mutate(data, random, changes.are_gentle)
    return data


def _json(file: Path, random: Random, changes: Changes) -> None:
    file.write_text(json.dumps(_mutated(json.loads(file.read_bytes()), random, changes)))


def _json_lines(file: Path, random: Random, changes: Changes) -> None:
    lines = _mutated(list(map(json.loads, file.read_bytes().splitlines())), random, changes)
    file.write_text("".join(json.dumps(line) + "\n" for line in (lines if isinstance(lines, list) else [lines])))


def _pickle(file: Path, random: Random, changes: Changes) -> None:
    file.write_bytes(pickle.dumps(_mutated(load_plain_data(file, None)[0], random, changes), 4))


def _ring(file: Path, random: Random, changes: Changes) -> None:
    first_line, _, packed = file.read_bytes().partition(b"\n")
    header, entries = json.loads(first_line), list(map(list, RING_ENTRY.iter_unpack(packed)))
    if random.random() < 0.5:
        header = _mutated(header, random, changes)
    else:
        for _ in range(changes.number):
            field, seed = random.randrange(len(_RING_FIELD_BITS)), random.random()
            for entry in entries if random.random() < 0.2 else [random.choice(entries)]:
                entry[field] = nearby(entry[field], Random(seed)) % (1 << _RING_FIELD_BITS[field])
    file.write_bytes(json.dumps(header).encode() + b"\n" + b"".join(RING_ENTRY.pack(*entry) for entry in entries))


def _database(file: Path, random: Random, changes: Changes) -> None:
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        for _ in range(changes.number):
            # The change may be one that SQLite forbids, such as dropping a table's last column.
            with contextlib.suppress(sqlite3.Error, OverflowError, UnicodeError):
                _change_a_table(connection, random, changes.are_gentle)


def _change_a_table(connection: sqlite3.Connection, random: Random, gently: bool) -> None:
    columns = "SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c WHERE m.type = 'table'"
    table, column = random.choice(connection.execute(columns).fetchall())
    row, value = random.choice(connection.execute(f"SELECT rowid, [{column}] FROM {table}").fetchall() or [(0, 0)])
    rows = "1" if random.random() < 0.3 else f"rowid = {row}"
    if gently:
        value = shifted(value, random) if isinstance(value, int) else value
        connection.execute(f"UPDATE {table} SET [{column}] = ? WHERE rowid = {row}", [value])
    elif random.random() < 0.15:
        statements = f"DROP TABLE {table}", f"ALTER TABLE {table} DROP [{column}]", f"DELETE FROM {table} WHERE {rows}"
        connection.execute(random.choice((*statements, f"INSERT INTO {table} SELECT * FROM {table} WHERE {rows}")))
    else:
        other = random.choice((None, None, 0.5, 1e300, b"", b"\xff\0", random.choice(TEXTS), random.choice(NUMBERS)))
        value = other if random.random() < 0.3 else nearby(value, random)
        connection.execute(f"UPDATE {table} SET [{column}] = ? WHERE {rows}", [value])


_BY_FIRST_BYTES: dict[bytes, Callable[[Path, Random, Changes], None]] = {
    b"SQLite": _database,
    b"\x80": _pickle,
    b'{"format": "stepscope-ring"': _ring,
    b"{": _json,
    b"[": _json,
}
