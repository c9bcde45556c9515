"""torch's own dumps of collectives as a source."""

import copy
import gzip
import json
import pickle
import shutil

import pytest
import torch

import stepscope
from bad_input.commands import ask_everything
from programs import bare, write
from reading.terminal import refusal
from watching.jobs import RANKS

# Rank 2 broadcasts where the others sum. A thread then dumps, as NCCL's watchdog would.
PROGRAM = """
os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
rank, values = start_ranks(3), torch.ones(4)
for step in range(5):
    dist.all_reduce(values)
work = dist.broadcast(values, 0, async_op=True) if rank == 2 else None  # odd
work = work or dist.all_reduce(values, async_op=True)
c10d = torch._C._distributed_c10d
forms = {"pickles/nccl_trace_rank_{}": c10d._dump_fr_trace, "json/trace_{}.json": c10d._dump_fr_trace_json}
for name, dump in forms.items():
    os.makedirs(os.path.dirname(name), exist_ok=True)
    with open(name.format(rank), "wb") as file:
        file.write(dump())
while len(os.listdir("json")) < 3 or not all(os.path.getsize(f"json/{name}") for name in os.listdir("json")):
    time.sleep(0.05)
os._exit(0)
"""

pytestmark = pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="torch keeps none")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    assert bare(write(folder, RANKS + PROGRAM), cwd=folder).returncode == 0
    return folder


def changed(dumps, folder, change):
    """Write the dumps again, each as `change` leaves it for its rank. One for which it returns False is left out."""
    first = pickle.loads((dumps / "pickles" / "nccl_trace_rank_0").read_bytes())
    for rank in range(3):
        dump = copy.deepcopy(first)
        if change(rank, dump["entries"]) is not False:
            (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump, 2))
    return stepscope.load(folder).summary().hang


@pytest.mark.parametrize("form", ["pickles", "json"])
def test_the_rank_that_called_something_else_is_named(dumps, form):
    profile = stepscope.load(dumps / form)
    hang = profile.summary().hang
    lines = (dumps / "program.py").read_text().splitlines()
    assert (hang["kind"], hang["rank"]) == ("mismatched_collectives", 2)
    assert (
        "number 6 of process group 0 it called broadcast of Float[4], where others called all_reduce"
        in hang["diagnosis"]
    )
    assert lines[hang["line"] - 1].endswith("# odd") if form == "pickles" else hang["line"] is None
    assert profile.sql("SELECT count(*) AS calls FROM collective_calls").rows == [{"calls": 18}]


def test_other_sizes_a_missing_call_a_missing_dump_and_agreement(dumps, tmp_path):
    def other_size(rank, entries):
        entries[-1]["input_sizes"] = [[4 + (rank == 1)]]

    def finished(rank, entries):
        for entry in entries:  # gloo retires a call just after it returns, so an earlier one may be pending too
            entry["retired"] = True

    changes = (
        other_size,
        lambda rank, entries: rank or entries.pop(),
        lambda rank, _: rank != 1,
        lambda *_: None,
        finished,
    )
    found = []
    for number, change in enumerate(changes):
        (folder := tmp_path / str(number)).mkdir()
        hang = changed(dumps, folder, change)
        found.append(hang and (hang["kind"], hang["rank"]))
    mismatched = "mismatched_collectives"
    assert found == [(mismatched, 1), (mismatched, 0), ("dead_rank", 1), ("collective", 0), None]


def test_dumps_as_people_send_them(dumps, tmp_path):
    expected = stepscope.load(dumps / "json").summary().hang
    (folder := tmp_path / "sent").mkdir()
    for rank in range(3):
        text = json.dumps(json.loads((dumps / "json" / f"trace_{rank}.json").read_text()), indent=2)
        content = text.replace("\n", "\r\n").encode("utf-8-sig")
        (folder / f"trace_{rank}.json{'.gz' * (rank % 2)}").write_bytes(gzip.compress(content) if rank % 2 else content)
    assert stepscope.load(folder).summary().hang == expected
    assert stepscope.load(shutil.make_archive(tmp_path / "all", "zip", dumps / "json")).summary().hang == expected


@pytest.mark.parametrize("name", ["pickles/nccl_trace_rank_1", "json/trace_1.json"])
def test_a_dump_that_is_cut_short_is_refused(dumps, tmp_path, name):
    (tmp_path / "trace_1").write_bytes((dumps / name).read_bytes()[:700])
    assert "cut short" in refusal("summary", tmp_path / "trace_1")


@pytest.mark.slow
def test_every_command_answers_or_refuses(dumps, tmp_path):
    answers = dict(ask_everything(dumps / "pickles", tmp_path))
    assert not answers["summary"].status and not answers["hang"].status and not answers["report"].status
