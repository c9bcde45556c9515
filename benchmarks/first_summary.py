"""Times the first summary of a large trace, beside HolisticTraceAnalysis and torch-tb-profiler.

There are three traces: a generated one, a real GPU's repeated, and one that torch records here with stacks and memory.
Each tool is a whole process that starts with nothing cached, except the trace in the system's page cache. The
tools take turns, so that a change in the machine's speed affects them all. A peer that fails is timed up to then.

Memory is the peak resident size, summed over the process tree. The peers are installed into an environment of their
own, unless `--peers-python` names one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from measuring import Cost, first_summary, measure, median
from tiling import write_tiled

_RECORDER = Path(__file__).with_name("small_transformer.py")
_PEERS_ENVIRONMENT = Path(__file__).parent / ".venv"
_PEERS_PACKAGES = ["HolisticTraceAnalysis==0.5.0", "torch-tb-profiler==0.4.3", "pandas>=2,<3"]
# The least that each peer needs to say where the time goes. Neither is asked to draw anything.
_PEERS = {
    "HolisticTraceAnalysis": """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=os.path.dirname(sys.argv[1]))
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_gpu_kernel_breakdown(visualize=False))
""",
    "torch-tb-profiler": """
import os, sys
from torch_tb_profiler.profiler.data import RunProfileData
profile = RunProfileData.parse("worker", None, sys.argv[1], os.path.dirname(sys.argv[1]))
print(profile.avg_costs.costs, len(profile.op_list_groupby_name), profile.kernel_stat)
""",
}


def peers_python() -> Path:
    python = _PEERS_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        venv.create(_PEERS_ENVIRONMENT, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_PEERS_PACKAGES], check=True)
    return python


def _report(costs: dict[str, list[Cost]]) -> None:
    """A ratio is the median of those within each round."""
    print(f"{'':22}{'wall s':>8}{'range':>15}{'CPU s':>8}{'peak MB':>9}{'wall':>8}{'CPU':>8}{'memory':>8}")
    for tool, runs in costs.items():
        cost, spread = median(runs), f"{min(runs).seconds:.2f}-{max(runs).seconds:.2f}"
        rounds = list(zip(runs, costs["stepscope"], strict=True))
        ratios = (statistics.median(its[at] / ours[at] for its, ours in rounds) for at in range(3))
        print(
            f"{tool:22}{cost.seconds:8.2f}{spread:>15}{cost.cpu_seconds:8.2f}{cost.megabytes:9,.0f}",
            *(f"{ratio:6.1f}x" for ratio in ratios),
            flush=True,
        )


def _write(kind: str, trace: Path, options: argparse.Namespace) -> None:
    if kind == "recorded":
        command = [sys.executable, _RECORDER, trace, "--megabytes", str(options.megabytes)]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
    else:
        write_tiled(trace, options.megabytes, options.tile if kind == "tiled" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=float, default=170)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers-python", type=Path, help="a Python that has the peers (default: make one)")
    parser.add_argument("--tile", type=Path, metavar="TRACE", help="the real trace; without it, that one is left out")
    options = parser.parse_args()
    python = options.peers_python or peers_python()

    for kind in ("generated", *["tiled"] * bool(options.tile), "recorded"):
        costs: dict[str, list[Cost]] = {tool: [] for tool in ("stepscope", *_PEERS)}
        with tempfile.TemporaryDirectory() as folder:
            _write(kind, trace := Path(folder, "trace.json"), options)
            print(f"\n{kind}, {trace.stat().st_size / 1e6:,.0f} MB, {os.cpu_count()} cores; medians", flush=True)
            for _ in range(options.rounds):
                costs["stepscope"].append(first_summary(trace))
                for peer, program in _PEERS.items():
                    costs[peer].append(measure([python, "-c", program, trace], may_fail=True))
        _report(costs)


if __name__ == "__main__":
    main()
