"""The manual's commands and Python examples run, on files with the names that they use."""

import gzip
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import support
from bad_input import samples
from reading.terminal import command
from stepscope.cli import run as run_command
from stepscope.cli.main import _STARTS_A_PROGRAM, _parser
from stepscope.ingest.files import zstd
from support import PAGES, ROOT

TWO_RANKS = ROOT / "tests" / "released" / "format-1" / "two_ranks"
ON_A_GPU = ROOT / "tests" / "fixtures" / "demo-on-h200"
RUNS = ("before", "after", "runs/before", "runs/after")
# These need a cluster, another program, a live job or a hang, so they are only parsed.
NEEDS_MORE = re.compile(r"--ray|--nnodes|env/bin|package\.train|\$n|accelerate| trigger | top | doctor| dumps")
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
        re.split(" [#>]", line)[0].strip()
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.splitlines()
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


@pytest.mark.parametrize(
    "line", [line for line in RUNNABLE if not line.startswith(("stepscope run", "stepscope tune"))]
)
def test_a_command_that_reads(line, named_files, monkeypatch):
    monkeypatch.chdir(named_files)
    status, out, err = command(*shlex.split(line.replace("--stall 200", "--stall 16"))[1:])  # the stored run's
    assert status == 0 and (out or "Wrote" in err), err


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("line", [line for line in RUNNABLE if line.startswith("stepscope run")])
def test_a_command_that_records(line, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    words = shlex.split(re.sub(r"--nproc-per-node \d+", "--standalone --local-addr 127.0.0.1 --nproc-per-node 2", line))
    finished = support.stepscope(*words[1:], cwd=tmp_path)
    assert finished.returncode == 0 and "10 training steps" in finished.stderr, finished.stderr
    assert list(tmp_path.rglob("report.html"))


def test_the_python_of_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    given = {"query": torch.ones(2), "epoch": 0, "queue": []}
    for block in blocks(ROOT / "docs" / "python.md", "python"):
        exec(block, given)
    printed = capsys.readouterr().out
    assert "20 training steps" in printed and "composed" in printed and len(given["steps"]) == 20


def shown_lines(page, program):
    """The lines of an example that a page's outputs name first."""
    found = (re.search(rf"{program}:\d+", block) for block in blocks(ROOT / "docs" / page, "text"))
    return [each[0] for each in found if each]


def test_the_recipe_for_an_idle_gpu_quotes_the_recording():
    printed = command("summary", ON_A_GPU).out + command("whatif", ON_A_GPU, "--remove", "phase=input").out
    shown = "".join(blocks(ROOT / "docs" / "recipes" / "idle-gpu.md", "text")).splitlines()
    assert len(shown) > 10 and [line for line in shown if line not in printed.splitlines()] == []


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("page", "program", "question", "launcher"),
    [
        ("out-of-memory.md", "leak.py", "memory", ""),
        ("slow-compile.md", "graph_break.py", "compile", ""),
        (
            "slow-rank.md",
            "ranks.py",
            "ranks",
            "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3",
        ),
    ],
)
def test_a_recipe_names_the_line_that_its_page_shows(page, program, question, launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / program, tmp_path)
    assert (
        support.stepscope("run", "-o", "run", "--no-report", *launcher.split(), program, cwd=tmp_path).returncode == 0
    )
    (line,) = shown_lines(f"recipes/{page}", program)
    assert re.search(rf"{program}:\d+", command(question, tmp_path / "run").out)[0] == line


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_walk_through(tmp_path):
    program = (ROOT / "examples" / "train.py").read_text()
    (change,) = (block.splitlines(keepends=True) for block in blocks(ROOT / "docs" / "tuning.md", "diff"))
    old, new = ("".join(line[1:] for line in change if line[0] != other) for other in "+-")
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "edited.py").write_text(program.replace(old, new))
    subprocess.run(
        re.search("diff -u .*my.patch", (ROOT / "docs" / "tuning.md").read_text())[0], shell=True, cwd=tmp_path
    )

    before = support.stepscope("run", "-o", "run", "train.py", cwd=tmp_path)
    assert shown_lines("index.md", "train.py")[0] in before.stderr.partition("Verdict: ")[2].partition("\n\n")[0]
    checked = support.stepscope("tune", "--patch", "my.patch", "--budget", "90s", "train.py", cwd=tmp_path)
    assert re.search(r"Your patch: faster, same results", " ".join(checked.stdout.split())), checked.stdout
