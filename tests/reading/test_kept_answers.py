"""A repeated question is answered from the cache, and never with an answer that has gone stale."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import stepscope
from bad_input.samples import sample
from reading.long_traces import trace_text
from reading.terminal import command
from stepscope.cli import read
from stepscope.ingest.building import store_tables, tables_of
from stepscope.store import memo


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Run a command as its own process would, check it against one that keeps nothing, and say if it was kept."""
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(memo, "_FINE_CLOCK_NS", 0)

    def was_kept(*arguments):
        with mock.patch.object(memo, "is_on", True), mock.patch.object(read, "_answer", wraps=read._answer) as work:
            answer = command(*arguments)
        assert answer == command(*arguments)
        return not work.called

    return was_kept


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "traces" / "rank0.json").parent.mkdir()
    path.write_bytes(trace_text(4))
    return path


@pytest.mark.parametrize("printed_as", ["text", "json", "csv"])
def test_the_second_answer_is_the_first(ask, trace, printed_as):
    trace.write_bytes(trace_text(4).replace(b"aten::op1", 'say "é"'.encode()))  # which brings a note
    assert [ask("ops", trace, "--format", printed_as) for _ in range(2)] == [False, True]


def test_a_file_that_changes_but_keeps_its_size_and_date(ask, trace):
    ask("ops", trace)
    before = trace.stat()
    trace.write_bytes(trace_text(4).replace(b'"dur": 30', b'"dur": 31'))
    os.utime(trace, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not ask("ops", trace)
    trace.unlink()
    assert not ask("ops", trace)


def test_other_options_and_another_working_folder(ask, trace, monkeypatch):
    questions = [(), ("--limit", 1), ("--sort", "name"), ("--rank", 0), ("--peak", "fp32=1T"), ("--peak", "fp32=2T")]
    assert {ask("ops", trace, *options) for options in questions} == {False}
    assert ask("ops", trace, "--limit", 1)
    monkeypatch.chdir(trace.parent)
    assert not ask("ops", trace, "--limit", 1)


FOLDER_CHANGES = {
    "a rank": lambda folder: (folder / "rank1.json").write_bytes(trace_text(5)),
    "an empty file becomes a trace": lambda folder: (folder / "later").write_bytes(trace_text(5)),
    "a trace deep inside": lambda folder: (folder / "a" / "b" / "other.json").write_bytes(trace_text(5)),
}


@pytest.mark.parametrize("change", FOLDER_CHANGES)
def test_a_folder_that_changes(ask, trace, change):
    (trace.parent / "a" / "b").mkdir(parents=True)
    (trace.parent / "later").touch()
    assert [ask("steps", trace.parent) for _ in range(2)] == [False, True]
    FOLDER_CHANGES[change](trace.parent)
    assert not ask("steps", trace.parent)


def test_a_database_whose_changes_are_still_in_its_journal(ask, tmp_path):
    database = sqlite3.connect(path := sample("nsight", tmp_path))
    database.execute("PRAGMA journal_mode = WAL")
    assert [ask("kernels", path) for _ in range(2)] == [False, True]
    with database:
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET [end] = [end] + 1000")
    assert not ask("kernels", path)
    database.close()


@pytest.fixture
def run(tmp_path):
    """A run on a GPU that the table lacks, and whose peaks were measured."""
    folder = sample("run", tmp_path)
    for file in folder.glob("processes/*/*.json*"):
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as content:
            text = content.read().replace(b"A100-SXM4-40GB", b"X999")
        file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)
    gpu = {"kind": "gpu", "name": "NVIDIA X999", "threads": None, "memory_bytes": 40 << 30, "multiprocessors": 108}
    (folder / "peaks.json").write_text(json.dumps([json.loads((folder / "peaks.json").read_text())[0] | gpu]))
    return folder


def test_a_run_whose_peaks_or_trials_change(ask, run):
    assert [ask("ops", run) for _ in range(2)] == [False, True]
    assert "X999" in stepscope.load(run).ops().peaks[0]["name"]
    (peak,) = json.loads((run / "peaks.json").read_text())
    (run / "peaks.json").write_text(json.dumps([peak | {"bandwidth": peak["bandwidth"] / 100}]))
    assert [ask("ops", run), ask("compile", run)] == [False, False]
    (run / "tuning.json").write_text("damaged")
    assert not ask("compile", run)


def test_what_depends_on_the_machine_or_on_the_moment_is_not_kept(ask, run, trace):
    (run / "peaks.json").unlink()
    assert not any([ask("ops", run), ask("ops", run)])
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"launcher_pid": 1}))
    (run / "ending.json").unlink(missing_ok=True)
    assert not any([ask("steps", run), ask("steps", run), ask("sql", trace, "SELECT 1"), ask("sql", trace, "SELECT 1")])


def test_a_file_that_may_yet_change_unseen_is_not_trusted(ask, trace, monkeypatch):
    monkeypatch.setattr(memo, "_FINE_CLOCK_NS", 3600 * 10**9)
    assert not any([ask("steps", trace), ask("steps", trace)])


def test_damaged_answers_and_lost_tables_are_made_again(ask, trace, tmp_path):
    ask("steps", trace)
    shutil.rmtree(tmp_path / "cache" / "tables")
    assert not ask("ops", trace)
    for entry in (tmp_path / "cache" / "answers").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"aten::op1", b"aten::op7"))
    assert [ask("ops", trace) for _ in range(2)] == [False, True]


def test_answers_are_private_and_few(ask, trace, tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "_MOST_ENTRIES", 3)
    (answers := tmp_path / "cache" / "answers").mkdir(0o700, parents=True)
    (answers / "mine.txt").touch()
    for limit in range(4):
        ask("steps", trace, "--limit", limit)
    assert len(list(answers.iterdir())) == 4 and (answers / "mine.txt").exists()
    shutil.rmtree(answers)
    ask("steps", trace)
    assert answers.stat().st_mode & 0o077 == 0


def test_a_graph_capture_whose_link_comes_to_lead_somewhere(ask, trace, tmp_path):
    (captures := tmp_path / "captures").mkdir()
    (captures / "a.json").write_bytes(trace_text(1).replace(b"cudaLaunchKernel", b"cudaStreamBeginCapture"))
    (captures / "b.json").symlink_to(tmp_path / "later.json")
    assert [ask("steps", trace, "--graph-capture", captures) for _ in range(2)] == [False, True]
    (tmp_path / "later.json").write_text("damaged")
    assert not ask("steps", trace, "--graph-capture", captures)


def test_a_runs_own_tables_are_not_used_after_an_edit_that_keeps_the_size(run):
    store_tables(run)
    assert tables_of(run) == run / "tables"
    (log,) = run.glob("processes/*/watch.jsonl")
    log.write_text(log.read_text().replace("Made-up CPU", "Other-1 CPU"))
    assert stepscope.load(run).sql("SELECT cpu_name FROM processes").rows == [{"cpu_name": "Other-1 CPU"}]


def test_another_release_with_the_same_version(trace, tmp_path):
    package = shutil.copytree(Path(stepscope.__file__).parent, tmp_path / "other" / "stepscope")

    def steps():
        environment = os.environ | {"PYTHONPATH": str(package.parent), "STEPSCOPE_CACHE": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-m", "stepscope", "steps", trace], env=environment, text=True)

    assert "Forward" in steps()
    for file in (package / "output").rglob("*.py"):
        file.write_text(file.read_text().replace("Forward", "Onwards").replace(".capitalize()", ".upper()"))
    assert "Forward" not in steps()


WATCHED = """
import json, os, sys
from stepscope.cli.main import main
from stepscope.store import memo

touched = set()
sys.addaudithook(lambda event, given: event in ("open", "os.scandir", "os.listdir") and touched.add(str(given[0])))
memo.is_on, memo._FINE_CLOCK_NS = True, 0
memo._under_way.append(inputs := memo._Inputs())
for name in sys.argv[2:]:
    assert main([name, sys.argv[1]]) == 0
assert not inputs.may_change
print(json.dumps([sorted(touched), sorted(inputs.states)]))
"""


def test_every_file_that_a_command_reads_is_one_that_its_answer_depends_on(run, tmp_path):
    (run / "hangs" / "1").mkdir(parents=True)
    (run / "hangs" / "1" / "host.json").write_text("{}")
    kept = [name for name in read._COMMANDS if name not in read._NEVER_KEPT]
    environment = os.environ | {"STEPSCOPE_CACHE": str(cache := tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, "-c", WATCHED, run, *kept], env=environment, text=True)
    touched, noted = json.loads(output.splitlines()[-1])
    apart = tuple(map(str, (cache, run / "tables", *filter(None, sys.path), "/proc", "/sys", "/usr", "/etc")))
    in_the_run = {path for path in touched if path.startswith(str(run)) and not path.startswith(str(run / "tables"))}
    assert len(in_the_run) > 5
    elsewhere = {path for path in touched if os.path.isfile(path) and not path.startswith(apart)}
    assert {path for path in in_the_run | elsewhere if os.path.exists(path)} <= set(noted)
