"""How databases and Nsight reports are found, opened, converted and refused."""

import gzip
import shlex
import shutil
import sqlite3
import tempfile
from contextlib import closing

import pytest

import stepscope
from reading.made_databases import Nsight, Nvprof
from reading.made_traces import select
from stepscope.contract.errors import StepscopeError

REPORT = b"NVIDIA Tegra Profiler Report 2025@1@3"


def database(path, kernel="k"):
    return Nsight().kernel(kernel, 0).save(path)


def kernels(source):
    return [name for (name,) in select(stepscope.load(source), "SELECT name FROM device_events ORDER BY rank, id")]


def refusal(source):
    with pytest.raises(StepscopeError) as caught:
        stepscope.load(source)
    assert "\n" not in str(caught.value)
    assert str(source) in str(caught.value)
    return str(caught.value)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_wal_database_with_an_awkward_name_is_left_as_it_was(tmp_path):
    folder = tmp_path / "a b?mode=rw#%41"
    folder.mkdir()
    with closing(sqlite3.connect(database(folder / "größe?.json"))) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    before, changed = contents(folder), folder.stat().st_mtime_ns
    assert kernels(folder / "größe?.json") == ["k"]
    assert (contents(folder), folder.stat().st_mtime_ns) == (before, changed)


def test_changes_that_are_still_in_the_wal_are_read(tmp_path):
    path = database(tmp_path / "live.sqlite")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        for name in ("first", "second"):
            writer.execute("UPDATE StringIds SET value = ? WHERE id = 2", [name])
            before = contents(tmp_path)
            assert kernels(path) == [name]
            assert contents(tmp_path) == before


def test_a_folder_is_read_by_content_in_order_of_number(tmp_path):
    database(tmp_path / "rank10.sqlite", "ten")
    Nvprof().kernel("nine", 0).save(tmp_path / "rank9")
    packed = database(tmp_path / "rank2.sqlite.gz", "two")
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    (tmp_path / "rank10.nsys-rep").write_bytes(REPORT)
    (tmp_path / "rank11.sqlite").write_bytes(b"")
    (tmp_path / "queries.sql").write_text("SELECT 1")
    assert kernels(tmp_path) == ["two", "nine", "ten"]
    ((skipped,),) = select(stepscope.load(tmp_path), "SELECT message FROM warnings WHERE code = 'file_skipped'")
    assert "rank11.sqlite" in skipped


def test_the_environment_is_never_read(tmp_path, monkeypatch):
    made = Nsight().kernel("k", 0).range("label", 0, 5)
    for table in ("TARGET_INFO_SYSTEM_ENV", "META_DATA_CAPTURE"):
        made.add(table, name="TOKEN", value="hunter2")
    made.string("TOKEN=hunter2")
    path, connect, touched = made.save(tmp_path / "report.sqlite"), sqlite3.connect, set()

    def watched(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_authorizer(lambda _action, table, *_: touched.add(table) or sqlite3.SQLITE_OK)
        return connection

    monkeypatch.setattr(sqlite3, "connect", watched)
    profile = stepscope.load(path)
    assert touched & set(made.tables) == set(made.tables) - {"TARGET_INFO_SYSTEM_ENV", "META_DATA_CAPTURE"}
    assert "hunter2" not in str([select(profile, f"FROM {name}") for (name,) in select(profile, "SHOW TABLES")])


def test_bad_databases_are_refused_with_their_cause(tmp_path):
    whole = database(tmp_path / "whole").read_bytes()
    for cause, content in {
        f"cut short, at 5,000 of {len(whole):,} bytes": whole[:5000],
        "cut short, at 20 bytes": whole[:20],
        "the database is damaged": whole[:4096] + b"\xff" * (len(whole) - 4096),
        "gzip stream is cut short": gzip.compress(whole)[:-20],
    }.items():
        (tmp_path / "bad").write_bytes(content)
        assert cause in refusal(tmp_path / "bad")
    foreign = Nsight().add("runs", name="x")
    del foreign.tables["StringIds"]
    assert "not one from Nsight Systems or nvprof" in refusal(foreign.save(tmp_path / "foreign"))
    assert "no such column" in refusal(Nsight().cupti("KERNEL", start=1).save(tmp_path / "unfamiliar"))
    assert "no integer" in refusal(Nsight().kernel("k", 0, start="soon").save(tmp_path / "mistyped"))


@pytest.fixture
def install_nsys(tmp_path, monkeypatch):
    """The PATH has only a stand-in, once that is installed. It notes its arguments, and then runs `body`."""
    tools, scratch = tmp_path / "bin", tmp_path / "scratch"
    tools.mkdir()
    scratch.mkdir()
    export = shlex.join([shutil.which("cp"), str(database(tools / "exported"))]) + ' "$5"'
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def install(body=export):
        (tools / "nsys").write_text(f'#!/bin/sh\necho "$@" >> "$0.log"\n{body}\n')
        (tools / "nsys").chmod(0o755)
        return tools / "nsys.log"

    yield install
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(("name", "content"), [("my run.nsys-rep", REPORT), ("old.qdrep", b"\0"), ("renamed", REPORT)])
def test_a_report_is_converted_once_and_elsewhere(tmp_path, install_nsys, name, content):
    log, report = install_nsys(), tmp_path / "reports" / name
    report.parent.mkdir()
    report.write_bytes(content)
    assert kernels(report) == kernels(report) == ["k"]
    (call,) = log.read_text().splitlines()
    assert call.startswith("export --type sqlite --output ") and call.endswith(str(report))
    assert contents(report.parent) == {name: content}


def test_nsys_is_given_a_compressed_report_unpacked(tmp_path, install_nsys):
    log = install_nsys()
    (tmp_path / "a.nsys-rep.gz").write_bytes(gzip.compress(REPORT))
    assert kernels(tmp_path / "a.nsys-rep.gz") == ["k"] and log.read_text().endswith("/a.nsys-rep\n")


def test_without_nsys_the_command_is_given_and_nothing_is_cached(tmp_path, install_nsys):
    report = tmp_path / "my run.nsys-rep"
    report.write_bytes(REPORT)
    database(tmp_path / "another.sqlite", "other")
    assert f"nsys export --type sqlite --output '{tmp_path}/my run.sqlite' '{report}'" in refusal(report)
    assert "not on the PATH" in refusal(tmp_path)
    install_nsys("echo 'Report was created in a newer' >&2; echo version >&2; exit 3")
    assert refusal(report).endswith("(exit status 3): Report was created in a newer version")
    install_nsys()
    assert kernels(tmp_path) == ["other", "k"]
