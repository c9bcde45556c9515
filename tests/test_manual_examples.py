"""The manual's commands and Python examples run, on files with the names that they use."""

import gzip
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import stepscope
import support
from bad_input import samples
from reading.terminal import command
from stepscope.cli import run as run_command
from stepscope.cli.main import _STARTS_A_PROGRAM, _parser
from stepscope.ingest.files import zstd
from support import PAGES, ROOT

TWO_RANKS = ROOT / "tests" / "released" / "format-1" / "two_ranks"
ON_A_GPU = ROOT / "tests" / "fixtures" / "demo-on-h200"
RUNS = ("before", "after", "run-a", "run-b", "a1", "a2", "a3", "b1", "b2", "b3")
# These need a cluster, another program or a live job, so they are only parsed.
NEEDS_MORE = re.compile(r"--ray|\.nsys-rep|--nnodes|env/bin|package\.train|\$n|accelerate| trigger |generate\.py")
PROGRAM = """
import torch
model = torch.nn.Linear(4, 4)
for _ in range(10):
    model(torch.ones(4)).sum().backward()
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def lines_that_begin(word):
    lines = (
        line.partition(" #")[0].strip() for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()
    )
    return list(dict.fromkeys(line for line in lines if re.match(word, line)))


COMMANDS = lines_that_begin("stepscope ")
RUNNABLE = [line for line in COMMANDS if not NEEDS_MORE.search(line)]


@pytest.fixture(scope="module")
def named_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(TWO_RANKS, folder / "run")
    for name in RUNS:
        shutil.copytree(ON_A_GPU, folder / name)
    (trace,) = ON_A_GPU.glob("processes/*/*.trace.json.gz")
    shutil.copy(trace, folder / "trace.json.gz")
    (folder / "trace.json.zst").write_bytes(zstd.compress(gzip.decompress(trace.read_bytes())))
    samples.ranks(folder / "traces")
    shutil.make_archive(folder / "traces", "gztar", folder, "traces")
    samples.snapshot(folder / "snapshot.pickle")
    samples.nvprof(folder / "net.sql")
    (folder / "reports").mkdir()
    shutil.copy(samples.nsight(folder / "report.sqlite"), folder / "reports")
    replays, capture = samples.graphs(folder / "graphs")
    shutil.copy(replays, folder / "worker-trace.json.gz")
    (folder / "capture_traces").mkdir()
    shutil.copy(capture, folder / "capture_traces")
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_every_command_parses(line):
    words = shlex.split(line)[1:]
    take_a_value = _STARTS_A_PROGRAM.get(words[0])
    ours = run_command.split_off_program(words, take_a_value)[0] if take_a_value else words
    assert _parser().parse_args(ours).command == words[0]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "line", [line for line in RUNNABLE if not line.startswith(("stepscope run", "stepscope tune"))]
)
def test_a_command_that_reads(line, named_files, monkeypatch):
    monkeypatch.chdir(named_files)
    status, out, err = command(*shlex.split(line)[1:])
    assert status == 0 and (out or "Wrote" in err), err


@pytest.mark.slow
@pytest.mark.parametrize("line", [line for line in RUNNABLE if line.startswith("stepscope run")])
def test_a_command_that_records(line, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    words = shlex.split(re.sub(r"--nproc-per-node \d+", "--standalone --local-addr 127.0.0.1 --nproc-per-node 2", line))
    finished = support.stepscope(*words[1:], cwd=tmp_path)
    assert finished.returncode == 0 and "10 training steps" in finished.stderr, finished.stderr
    assert list(tmp_path.rglob("report.html"))


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "12 inference steps"),
        ("docs/python.md", "20 training steps"),
        ("docs/findings.md", " ms straggler "),
        ("docs/diff.md", "No change beyond noise"),
        ("docs/benchmarking.md", "composed"),
    ],
)
@pytest.mark.slow(keep=2)
def test_a_pages_python(page, printed, named_files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path if page == "docs/python.md" else named_files)
    given = {"stepscope": stepscope, "loader": torch.ones(12, 4), "train": torch.nn.Linear(4, 4)}
    given |= {"query": torch.ones(2), "epoch": 0, "queue": []}
    for block in blocks(ROOT / page, "python"):
        exec(block, given)
    assert printed in capsys.readouterr().out


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("line", lines_that_begin(r"\S+/python benchmarks/"))
def test_a_benchmark_takes_the_options_that_its_page_gives(line):
    script, *arguments = shlex.split(line)[1:]
    usage = subprocess.run([sys.executable, script, "--help"], cwd=ROOT, capture_output=True, text=True, timeout=120)
    if "No module named 'torchvision'" in usage.stderr:
        pytest.skip("it needs torchvision")
    assert usage.returncode == 0 and all(word in usage.stdout for word in arguments if word.startswith("--"))


@pytest.mark.slow
def test_the_walk_through(tmp_path):
    page, program = ROOT / "docs" / "walkthrough.md", (ROOT / "examples" / "generate.py").read_text()
    (change,) = (block.splitlines(keepends=True) for block in blocks(page, "diff"))
    old, new = ("".join(line[1:] for line in change if line[0] != other) for other in "+-")
    (first,), (second, comparison) = (block.splitlines() for block in blocks(page, "sh"))

    (tmp_path / "generate.py").write_text(program)
    before = support.stepscope(*first.split()[1:], cwd=tmp_path)
    (tmp_path / "generate.py").write_text(program.replace(old, new))
    after = support.stepscope(*second.split()[1:], cwd=tmp_path)

    (top, *_) = stepscope.load(tmp_path / "before").summary().findings
    assert top["kind"] == "kv_cache" and f"generate.py:{top['line']}" in blocks(page, "text")[0]
    assert "steam engine" in before.stdout and after.stdout == before.stdout
    assert "kv_cache" not in after.stderr
    assert support.stepscope(*comparison.split()[1:], cwd=tmp_path).stdout.startswith("Faster")
