"""Times the first summary of a large trace, beside HolisticTraceAnalysis and torch-tb-profiler.

Each tool is a whole process that starts with nothing cached, except the trace in the system's page cache. The
tools take turns, so that a change in the machine's speed affects them all.
"""

import argparse
import os
import subprocess
import tempfile
import venv
from pathlib import Path

from measuring import Cost, first_summary, measure, median
from tiling import add_tile_argument, write_tiled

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
    ours = median(costs["stepscope"])
    print(f"{'':22}{'wall s':>8}{'range':>15}{'CPU s':>8}{'peak MB':>9}{'time':>8}{'memory':>8}")
    for tool, runs in costs.items():
        cost, spread = median(runs), f"{min(runs).seconds:.2f}-{max(runs).seconds:.2f}"
        print(
            f"{tool:22}{cost.seconds:8.2f}{spread:>15}{cost.cpu_seconds:8.2f}{cost.megabytes:9,.0f}"
            f"{cost.seconds / ours.seconds:7.1f}x{cost.megabytes / ours.megabytes:7.1f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=float, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers-python", type=Path, help="a Python that has the peers (default: make one)")
    add_tile_argument(parser)
    options = parser.parse_args()
    python = options.peers_python or peers_python()

    costs: dict[str, list[Cost]] = {tool: [] for tool in ("stepscope", *_PEERS)}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        tiled = write_tiled(trace, options.megabytes, options.tile)
        print(f"{tiled.bytes / 1e6:,.0f} MB, {tiled.events:,} events, {os.cpu_count()} cores; medians", flush=True)
        for _ in range(options.rounds):
            costs["stepscope"].append(first_summary(trace))
            for peer, program in _PEERS.items():
                costs[peer].append(measure([python, "-c", program, trace]))
    _report(costs)


if __name__ == "__main__":
    main()
