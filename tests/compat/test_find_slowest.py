"""`python -m stepscope.compat.xformers.find_slowest`."""

import gzip
import json
import statistics
import subprocess
import sys
from collections import Counter

import pytest

from reading.made_traces import annotation, call, kernel, write
from stepscope.compat.xformers.find_slowest import main
from support import TRACES, needs_traces


def tables(capsys, folder):
    """The words of each row of each table, and the last line."""
    assert main([str(folder)]) == 0
    *blocks, ending = capsys.readouterr().out.strip().split("\n\n")
    return [[line.split() for line in block.splitlines()[1:]] for block in blocks], ending


def job(folder, compute_ms):
    """Twenty steps, in each of which all ranks leave a 1 ms all-reduce together."""
    for rank, own in enumerate(compute_ms):
        events = []
        for step in range(20):
            at, rest = 20_000 * step, 1000 * (max(compute_ms) - own + 1)
            events += [annotation(f"ProfilerStep#{step}", at, 20_000), call(at, 5, at + 1), call(at + 5, 5, at + 2)]
            events += [kernel(at + 20, 1000 * own, at + 1, "gemm")]
            events += [kernel(at + 20 + 1000 * own, rest, at + 2, "void rcclKernel_AllReduce")]
        write(folder / f"worker{rank}.json", events, distributedInfo={"rank": rank, "world_size": len(compute_ms)})
    return folder


@pytest.mark.slow
def test_it_names_the_late_rank_without_torch(tmp_path):
    script = "import runpy, sys; sys.modules['torch'] = None; "
    script += "runpy.run_module('stepscope.compat.xformers.find_slowest', run_name='__main__')"
    command = [sys.executable, "-c", script, job(tmp_path, [10, 15, 10])]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert finished.returncode == 0, finished.stderr
    lines = [line.split() for line in finished.stdout.splitlines()]
    assert lines[1:4] == [["1", "20.00"], ["0", "120.00"], ["2", "120.00"]]
    assert ["gemm", "57.74", "233.33", "200.00", "300.00", "1"] in lines
    assert finished.stdout.splitlines()[-1].startswith("The straggler is rank 1.")


def test_a_balanced_job_has_no_straggler(tmp_path, capsys):
    assert tables(capsys, job(tmp_path, [10, 10]))[1] == "No straggler was found."


def test_lists_of_kernels_are_added_up_by_rank(tmp_path, capsys):
    (tmp_path / "kernels_rank00_a_1.100.csv").write_text('ncclKernel,1000\n"add<1, 2>",4000\nMemcpy HtoD,9000\n')
    (tmp_path / "kernels_rank00_a_1.200.csv").write_text("ncclKernel,2000.0\n")
    (tmp_path / "kernels_rank01_b_2.100.csv").write_text("ncclKernel,1000\n")
    (ranks, communication, computation), ending = tables(capsys, tmp_path)
    assert ranks == [["1", "1.00"], ["0", "3.00"]]
    assert communication == [["ncclKernel", "1.41", "2.00", "1.00", "3.00", "0"]]
    assert computation == [["add<1,", "2>", "2.83", "2.00", "0.00", "4.00", "0"]]
    assert ending.startswith("Naming the straggler takes the traces.")


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "the folder is empty"), ("gemm,1\ngemm,nan\n", "kernels_a.csv: line 2 is not")]
)
def test_bad_input_gets_one_line(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "kernels_a.csv").write_text(content)
    assert main([str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@needs_traces
@pytest.mark.parametrize("name", ["param-dlrm-8rank", "hta-sampled-2rank"])
@pytest.mark.slow
def test_public_ranks_agree_with_a_plain_sum(capsys, name):
    times = []
    for file in sorted((TRACES / "kineto" / name).iterdir()):
        times.append(Counter())
        for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]:
            if event.get("cat") == "kernel":
                times[-1][event["name"]] += event["dur"] / 1000
    (ranks, *kernels), _ = tables(capsys, TRACES / "kineto" / name)

    nccl = sorted((sum(ms for key, ms in own.items() if key.startswith("nccl")), at) for at, own in enumerate(times))
    ends = nccl if len(nccl) <= 6 else nccl[:3] + nccl[-3:]
    assert [row for row in ranks if row != ["..."]] == [[str(rank), f"{ms:,.2f}"] for ms, rank in ends]
    for rows, communicates in zip(kernels, (True, False), strict=True):
        names = [key for key in sum(times, Counter()) if key.startswith("nccl") == communicates]
        spread = sorted((statistics.stdev([float(own[key]) for own in times]) for key in names), reverse=True)
        assert [float(row[-5]) for row in rows] == pytest.approx(spread[:5], abs=0.006)
