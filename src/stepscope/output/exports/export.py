"""Writes a source's tables as files for other tools."""

import gzip
from pathlib import Path
from typing import Any

from stepscope.contract.errors import StepscopeError
from stepscope.contract.units import as_utf8
from stepscope.output.exports.perfetto import write_perfetto
from stepscope.output.exports.speedscope import write_speedscope
from stepscope.output.files import atomic_output
from stepscope.store.database import Database, literal
from stepscope.store.schema import TABLES

_FORMATS = ("perfetto", "speedscope", "parquet")
_FORMAT_BY_SUFFIX = {".json": "perfetto", ".gz": "perfetto", ".parquet": "parquet", "": "parquet"}


def export(database: Database, source: Path, output: Path, chosen_format: str | None, table: str | None) -> None:
    by_name = "speedscope" if "speedscope" in output.name else _FORMAT_BY_SUFFIX.get(output.suffix, output.suffix)
    chosen_format = chosen_format or by_name
    if chosen_format not in _FORMATS:
        raise StepscopeError(f"cannot export {output} as {chosen_format!r}; the formats are {', '.join(_FORMATS)}")
    if table is not None and (table not in TABLES or chosen_format != "parquet"):
        raise StepscopeError(f"a table can be named for Parquet only, and is one of {', '.join(TABLES)}")
    is_folder = chosen_format == "parquet" and table is None and output.suffix != ".parquet"
    with atomic_output(output, [source], is_folder) as draft:
        if is_folder:
            draft.mkdir()
            for name in TABLES:
                _write_parquet(database, name, draft / f"{name}.parquet")
        elif chosen_format == "parquet":
            _write_parquet(database, table or "events", draft)
        else:
            _write_json(database, chosen_format, draft, as_utf8(source.name), compressed=output.suffix == ".gz")


def _write_parquet(database: Database, table: str, path: Path) -> None:
    file = database.reachable(path.parent) / path.name
    database.connection.execute(f"COPY {table} TO {literal(str(file))} (FORMAT parquet, COMPRESSION zstd)")


def _write_json(database: Database, chosen_format: str, path: Path, name: str, compressed: bool) -> None:
    file: Any
    with gzip.open(path, "wb", compresslevel=3) if compressed else path.open("wb") as file:
        if chosen_format == "perfetto":
            write_perfetto(database, file)
        else:
            write_speedscope(database, file, name)
