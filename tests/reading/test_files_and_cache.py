"""Reading leaves the user's folder alone, never answers from stale tables, and keeps no secrets."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepscope
from reading.made_traces import op, ops_by_name, select, training, write
from reading.terminal import TABLE_COMMANDS, command
from stepscope.store import cache
from stepscope.store.schema import TABLES


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    return cache.cache_folder()


def was_parsed(path):
    reports = []
    assert stepscope.load(path, on_progress=lambda *report: reports.append(report)).ops().rows
    return bool(reports)


def test_nothing_is_written_beside_the_trace_or_in_the_working_folder(tmp_path, monkeypatch):
    path = write(tmp_path / "trace.json", training())
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o555)
    try:
        before = tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns
        assert command("summary", "trace.json").status == command("summary", ".").status == 0
        assert (tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns) == before
        assert list(tmp_path.iterdir()) == [path]
    finally:
        tmp_path.chmod(0o755)


@pytest.mark.parametrize("name", ['it\'s "my" run', "a[0]*?{x,y}", "rank=3", "前向き %s \\ $HOME"])
def test_odd_characters_in_any_path(name, tmp_path, monkeypatch):
    (folder := tmp_path / name).mkdir()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder / "cache"))
    profile = stepscope.load(write(folder / f"{name}.json", [op("a", 0, 1)]))
    assert select(profile, "SELECT name, rank FROM events") == [("a", 0)]
    profile.export(folder / f"{name}.parquet")
    assert (folder / f"{name}.parquet").read_bytes().startswith(b"PAR1")


def test_a_trace_is_parsed_once(tmp_path):
    path = write(tmp_path / "trace.json", training())
    assert [was_parsed(path), was_parsed(path)] == [True, False]


def test_a_file_replaced_by_one_of_the_same_size_and_date_is_read_again(tmp_path):
    path = write(tmp_path / "trace.json", [op("old", 0, 1)])
    assert list(ops_by_name(stepscope.load(path))) == ["old"]
    shutil.copystat(path, write(tmp_path / "new.json", [op("new", 0, 1)]))
    (tmp_path / "new.json").replace(path)
    assert list(ops_by_name(stepscope.load(path))) == ["new"]


def test_a_folder_is_read_again_when_a_file_changes_or_joins_it(tmp_path):
    write(tmp_path / "0.json", [op("a", 0, 1)])
    assert list(ops_by_name(stepscope.load(tmp_path))) == ["a"]
    write(tmp_path / "0.json", [op("aa", 0, 1)])
    assert list(ops_by_name(stepscope.load(tmp_path))) == ["aa"]
    write(tmp_path / "1.json", [op("b", 0, 1)])
    assert list(ops_by_name(stepscope.load(tmp_path))) == ["aa", "b"]


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 10)], ids=["removed", "cut"])
def test_damaged_tables_are_rebuilt(damage, tmp_path, cache_folder):
    path = write(tmp_path / "trace.json", training())
    stepscope.load(path)
    damage(next(cache_folder.glob("*/events/*.parquet")))
    assert was_parsed(path)


def test_an_unusable_cache_costs_only_the_caching(tmp_path, cache_folder):
    cache_folder.parent.write_text("a file, where a folder should be")
    path = write(tmp_path / "trace.json", training())
    assert [was_parsed(path), was_parsed(path)] == [True, True]


def test_readers_of_one_new_trace_at_once(tmp_path, cache_folder):
    path = write(tmp_path / "trace.json", training())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(stepscope.load(path).steps().rows), range(4))) == [3] * 4
    assert len(list(cache_folder.iterdir())) == 1


def test_a_full_cache_drops_old_tables_but_none_that_may_be_open(tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 1)
    stepscope.load(write(tmp_path / "old.json", [op("old", 0, 1)]))
    (old,) = cache_folder.iterdir()
    os.utime(old, (0, time.time() - 7 * 24 * 3600))
    still_open = stepscope.load(write(tmp_path / "open.json", [op("open", 0, 1)]))
    stepscope.load(write(tmp_path / "new.json", [op("new", 0, 1)]))
    assert not old.exists()
    assert list(ops_by_name(still_open)) == ["open"]


def test_secrets_in_a_trace_reach_no_table_export_or_output(tmp_path):
    secret = "hunter2"
    events = [
        *training(),
        op("aten::relu", 5000, 1, token=secret),
        {"ph": "M", "name": "process_labels", "pid": 1, "tid": 0, "ts": 0, "args": {"labels": secret}},
    ]
    metadata = {
        "metadata": {"env": {"HF_TOKEN": secret}},
        "host_name": secret,
        "traceName": f"/home/{secret}/trace.json",
        "distributedInfo": {"rank": 0, "store": secret},
        "deviceProperties": [{"id": 0, "name": "A100", "uuid": secret}],
    }
    path = write(tmp_path / "trace.json", events, **metadata)
    profile = stepscope.load(path)
    seen = [str(profile.sql(f"FROM {table}").rows) for table in TABLES]
    seen += [str(getattr(profile, name)().items()) for name in ("summary", *TABLE_COMMANDS)]
    for name in ("out.json", "out.speedscope.json"):
        profile.export(tmp_path / name)
        seen.append((tmp_path / name).read_text())
    assert "A100" in "".join(seen)
    assert secret not in "".join(seen)


def test_a_file_name_that_is_not_utf8(tmp_path):
    path = write(tmp_path / os.fsdecode(b"caf\xe9.json"), [op("a", 0, 1)])
    assert list(ops_by_name(stepscope.load(path))) == ["a"]
