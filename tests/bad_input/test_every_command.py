"""Every command, given each kind of source with each kind of damage, gives a result or one line."""

import gzip
import json
import os
import shutil
from random import Random

import pytest

import stepscope
from bad_input import made_run
from bad_input.commands import answer_or_one_line, ask_everything, bound_by_permissions, refused
from bad_input.samples import SAMPLES, graphs, sample
from stepscope.contract import layout
from stepscope.ingest.building import store_tables
from support import warning_counts


def rewritten(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


def replaced_by(make):
    return lambda file: (file.unlink(), make(file))


def zeroed(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


DAMAGE = {
    "empty": rewritten(lambda content: b""),
    "cut": rewritten(lambda content: content[: len(content) * 2 // 3]),
    "headless": rewritten(lambda content: content[len(content) // 3 :]),
    "zeroed": rewritten(zeroed),
    "noise": rewritten(lambda content: Random(0).randbytes(len(content))),
    "twice": rewritten(lambda content: content * 2),
    "cut gzip": rewritten(lambda content: gzip.compress(content)[:-30]),
    "other json": rewritten(lambda content: b'{"traceEvents": 1, "facts": {}, "lines": [null], "description": []}'),
    "deep json": rewritten(lambda content: b'{"a": ' + b"[" * 100_000),
    "missing": os.remove,
    "unreadable": lambda file: file.chmod(0),
    "folder": replaced_by(os.mkdir),
    "link to itself": replaced_by(lambda file: file.symlink_to(file.name)),
}
_OF_A_PROCESS = (
    *("workers/77.jsonl", "window-1.trace.json.gz", "window-1.python.json", "window-1.costs.json"),
    *("window-0.memory.json", "window-0.snapshot.pickle", "ring-0.bin", layout.LAST_STATE),
)
_PROCESS = f"{layout.PROCESSES}/{made_run.PROCESS}"
# A run's steps can be read without any of these.
EXTRAS = [layout.ENDING, layout.PEAKS, *(f"{_PROCESS}/{name}" for name in _OF_A_PROCESS)]
# A kind of source, and the files to damage if it is a folder.
PLACES = {
    **{kind: (kind, [""]) for kind in SAMPLES if kind not in ("run", "ranks")},
    "one rank": ("ranks", ["rank1.json"]),
    "manifest": ("run", [layout.MANIFEST]),
    "log": ("run", [f"{_PROCESS}/{layout.LOG}"]),
    "extras": ("run", EXTRAS),
}
# These need more than a sound source: a running job, or a kind of record that not all formats have.
MAY_REFUSE = {"trigger", "memory", "diff", "whatif"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_sound_source_is_answered(kind, tmp_path):
    assert refused(ask_everything(sample(kind, tmp_path), tmp_path)) <= MAY_REFUSE


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("place", PLACES)
def test_a_damaged_source(place, damage, tmp_path):
    kind, files = PLACES[place]
    source = sample(kind, tmp_path)
    for file in files:
        DAMAGE[damage](source / file)
    with bound_by_permissions():
        answers = dict(ask_everything(source, tmp_path, turn=list(DAMAGE).index(damage)))
    assert not answers["summary"].status or (source.name in answers["summary"].err and place != "extras")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [*EXTRAS, "tables/steps/0.parquet"])
def test_one_damaged_extra_costs_no_step(file, damage, tmp_path):
    run = sample("run", tmp_path)
    if file.startswith(layout.TABLES):
        store_tables(run)
    DAMAGE[damage](run / file)
    with bound_by_permissions():
        steps = stepscope.load(run).steps().rows
    assert sum(step["kind"] == "train" for step in steps) == made_run.STEPS


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [layout.LOG, "ring-0.bin", "window-2.trace.json.gz"])
def test_a_stall_a_trigger_or_a_ring_of_a_damaged_run(name, damage, tmp_path):
    run = sample("run", tmp_path)
    process = run / layout.PROCESSES / made_run.PROCESS
    DAMAGE[damage](process / name)
    with bound_by_permissions():
        answer_or_one_line("summary", run, "--stall", made_run.STALLED)
        answer_or_one_line("summary", run, "--trigger", made_run.TRIGGER)
        answer_or_one_line("summary", process / "ring-0.bin")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_graph_capture(damage, tmp_path):
    replay, capture = graphs(tmp_path / "graphs")
    DAMAGE[damage](capture)
    with bound_by_permissions():
        finished = answer_or_one_line("kernels", replay, "--graph-capture", capture, "--format", "json")
    assert capture.name in finished.err or damage == "twice" or warning_counts(json.loads(finished.out))


def test_every_command_refuses_a_newer_run(tmp_path):
    run = sample("run", tmp_path)
    manifest = json.loads((run / layout.MANIFEST).read_text())
    (run / layout.MANIFEST).write_text(json.dumps(manifest | {"format_version": layout.FORMAT_VERSION + 1}))
    assert all("upgrade stepscope" in finished.err for _, finished in ask_everything(run, tmp_path))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: folder.chmod(0)], ids=["missing", "unreadable"])
@pytest.mark.parametrize("part", ["", layout.PROCESSES, f"{layout.PROCESSES}/{made_run.PROCESS}"])
def test_every_command_refuses_a_run_without_a_folder(part, harm, tmp_path):
    run = sample("run", tmp_path)
    harm(run / part)
    with bound_by_permissions():
        assert all(str(run) in finished.err for _, finished in ask_everything(run, tmp_path))
