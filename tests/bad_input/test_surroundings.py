"""Awkward paths, folders that cannot be written to, and streams that nobody reads."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import stepscope
from bad_input.commands import ask_everything, bound_by_permissions, refused
from bad_input.samples import SAMPLES, sample
from made_steps import trace_of
from profiles import calls, multiply
from programs import record
from reading import made_traces as made
from reading.terminal import command, refusal
from stepscope.ingest import building
from stepscope.store import cache
from support import STEPSCOPE

NAMES = {
    "all at once": os.fsdecode(b'it\'s "a" [0]*?{x,y} caf\xe9'),
    "glob": "a[0]*?{x,y}",
    "dash": "-o",
    "quotes": 'it\'s "my" run; $HOME %s \\',
    "unicode": "前向き é\n🔥",
    "like a url": "s3:",
}


def awkward_folder(name, tmp_path, monkeypatch):
    """Relative, since only then can a name be taken for an option or a URL."""
    monkeypatch.chdir(tmp_path)
    (folder := Path(NAMES[name])).mkdir()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder / "cache"))
    return tmp_path / folder if name == "dash" else folder


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["run", "nsight", "ranks"])
def test_every_command_with_an_awkward_source_output_and_cache(kind, name, tmp_path, monkeypatch):
    folder = awkward_folder(name, tmp_path, monkeypatch)
    source = sample(kind, tmp_path).rename(folder / NAMES[name])
    if kind == "run":
        building.store_tables(source)
    assert refused(ask_everything(source, folder, turn=list(NAMES).index(name))) <= {
        "trigger",
        *["memory"] * (kind == "nsight"),
    }
    assert command("diff", source, source, "--format", "json", "-o", folder / f"{NAMES[name]}.html").status == 0
    assert bool(list(folder.glob("cache/tables/*/events"))) == (kind != "run")


def test_a_large_job_in_a_cache_whose_name_is_not_utf8(tmp_path, monkeypatch):
    folder = awkward_folder("all at once", tmp_path, monkeypatch)
    monkeypatch.setattr(building, "MOST_PARTS_IN_FULL", 1)
    for rank in range(2):
        made.write(folder / f"{rank}.json", made.training(3 + rank))
    assert made.select(stepscope.load(folder), "SELECT DISTINCT rank FROM steps ORDER BY rank") == [(0,), (1,)]


def test_a_name_that_begins_with_a_dash_follows_two_dashes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made.write(tmp_path / "-t.json", made.training())
    assert command("export", "--output=-e.parquet", "--", "-t.json").status == 0
    assert (tmp_path / "-e.parquet").read_bytes().startswith(b"PAR1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ['it\'s "my" run; $HOME %s', "a[0]*?{x,y}", "前向き é🔥", "s3:"])
def test_recording_in_an_awkward_folder(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    body = "model = mlp()\nfor (x,) in batches(12): model(x).sum().backward()"
    run = record(folder, body, report=True, fresh=True)
    assert "stepscope: no" not in run.process.stderr
    assert len(run.steps) == 12 and run.calls("aten::addmm") and (run.folder / "report.html").exists()


def test_a_window_is_saved_under_a_path_that_torch_would_spoil(tmp_path):
    folder = tmp_path / os.fsdecode(b"a\\b\n$pid caf\xe9")
    with stepscope.profile(folder, collectors=[stepscope.Operators(), stepscope.ExecutionGraph()]) as profile:
        multiply()
    assert calls(profile)["aten::mm"] == 1
    assert [b"aten::mm" in each.read_bytes() for each in folder.glob("processes/*/*.graph.json")] == [True]


def make_read_only(folder):
    for each in (*folder.rglob("*"), folder):
        each.chmod(0o555)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_read_only_source_and_cache(kind, tmp_path, monkeypatch):
    source = sample(kind, tmp_path)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    make_read_only(tmp_path)
    with bound_by_permissions():
        assert command("summary", source).status == 0
    assert list(tmp_path.iterdir()) == [source]


def test_tables_in_a_cache_that_cannot_be_touched_are_still_used(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("read-only file system")

    source, reads = sample("timeline", tmp_path), []
    stepscope.load(source)
    monkeypatch.setattr(os, "utime", refuse)
    stepscope.load(source, on_progress=lambda *read: reads.append(read))
    assert not reads


def test_a_read_only_output_folder(tmp_path):
    source, folder = sample("kineto", tmp_path), tmp_path / "out"
    folder.mkdir(0o555)
    with bound_by_permissions():
        for words in (("report",), ("export",), ("diff", source)):
            assert "Permission denied" in refusal(*words, source, "-o", folder / "page.json")
        assert "Permission denied" in refusal("run", "-o", folder / "run", "--", "true")


def test_no_place_for_temporary_files(tmp_path, monkeypatch):
    source = sample("timeline", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert "gone" in refusal("summary", source)


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return open(writing, "wb")


def started(*arguments, shell_ending="", **streams):
    words = ["sh", "-c", f'exec "$@" {shell_ending}', "sh", *STEPSCOPE, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(words, timeout=120, text=True, **streams)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("arguments", [["--help"], ["peaks"], ["peaks", "--format", "json"]])
def test_a_full_disk_for_the_result_is_an_error(arguments):
    finished = started(*arguments, shell_ending=">/dev/full")
    assert finished.stderr == "stepscope: cannot write the result: No space left on device\n"
    assert finished.returncode == 2


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("ending", ["", "2>/dev/full", "2>&-"], ids=["pipe", "full", "closed"])
def test_lost_notes_cost_neither_the_result_nor_the_status(ending, tmp_path):
    source = sample("mxnet", tmp_path)
    with closed_pipe() as pipe:
        finished = started("ops", source, "--format", "csv", shell_ending=ending, stderr=pipe)
        assert (finished.returncode, finished.stdout.splitlines()[1][:4]) == (0, "dot,")
        refused = started("ops", tmp_path / "gone", shell_ending=ending, stderr=pipe)
        assert (refused.returncode, refused.stdout) == (2, "")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", ">&-", "2>&1"], ids=["pipe", "closed", "both"])
def test_a_gate_fails_though_nobody_reads_its_result(ending, tmp_path):
    sides = [
        made.write(tmp_path / f"{length}.json", trace_of(lambda step, length=length: step.host(length, "aten::mm")))
        for length in (100, 200)
    ]
    with closed_pipe() as pipe:
        finished = started("diff", *sides, "--fail-above", "5%", shell_ending=ending, stdout=pipe)
    assert finished.returncode == 1 and "Traceback" not in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["2>&1", ">&- 2>&-", ">/dev/full 2>&1"])
def test_a_job_keeps_its_status_without_any_output(ending, tmp_path):
    (script := tmp_path / "job.py").write_text("raise SystemExit(7)")
    with closed_pipe() as pipe:
        assert started("run", "-o", tmp_path / "run", script, shell_ending=ending, stdout=pipe).returncode == 7
    assert json.loads((tmp_path / "run" / "ending.json").read_text())["status"] == 7


def test_a_query_that_is_not_utf8(tmp_path):
    assert "UTF-8" in refusal("sql", sample("timeline", tmp_path), os.fsdecode(b"SELECT '\xe9'"))
