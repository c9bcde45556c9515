"""Shows how a first summary and the report grow with the number of ranks, beside HolisticTraceAnalysis.

Each rank is three generated steps in gzip, and one rank's loader takes 30 ms longer, which the summary should find.
Each figure is one run. The ranks have few collectives each, and the driver's memory grows with their number.
"""

import argparse
import compileall
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import stepscope
from first_summary import peers_python
from measuring import measure
from training_step import training_step

_STEPS, _LATE_NS = 3, 30_000_000
_EVENTS = '"traceEvents"'
_PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False))
"""


def write_job(folder: Path, size: int, late_rank: int) -> int:
    """Each host's clock is up to 5 ms off. Gives the bytes of JSON in a rank."""
    texts = training_step(_STEPS, wait_ns=_LATE_NS), training_step(_STEPS, late_ns=_LATE_NS)
    bodies = [gzip.compress(text[text.index(_EVENTS) :].encode(), 6) for text in texts]
    header = json.loads(texts[0].partition(_EVENTS)[0].rstrip(", \n") + "}")
    for rank in range(size):
        clock = header["baseTimeNanoseconds"] + random.Random(rank // 8).randrange(5_000_000)
        own = {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": size}, "baseTimeNanoseconds": clock}
        opening = json.dumps(header | own, indent=2).removesuffix("}") + ",\n"
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(opening.encode()) + bodies[rank == late_rank])
    return len(texts[0])


def run(size: int, flags: list[str], peer: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        job, cache, page = (Path(scratch, name) for name in ("job", "cache", "page.html"))
        job.mkdir()
        megabytes = size * write_job(job, size, late_rank := 2 * size // 3) / 1e6
        program, cached = [sys.executable, "-m", "stepscope"], {"STEPSCOPE_CACHE": str(cache)}
        first = measure([*program, "summary", job, *flags], **cached)
        tables = sum(file.stat().st_size for file in cache.rglob("*.parquet")) / 1e6
        again = measure([*program, "ranks", job], **cached)
        report = measure([*program, "report", job, "-o", page], **cached)
        answer = subprocess.check_output([*program, "ranks", job, "--format", "json"], env=os.environ | cached)
        late = json.loads(answer)["late"]
        if not late or (late["ranks"], late["phase"]) != ([late_rank], "input"):
            sys.exit(f"rank {late_rank} is late in input, but stepscope found {late}")
        print(
            f"{size:,} ranks, {megabytes:,.0f} MB of JSON\n"
            f"  first summary {first.seconds:.1f} s, {first.seconds / size * 1000:.0f} ms a rank; "
            f"driver {first.own_megabytes:,.0f} MB, all processes {first.megabytes:,.0f} MB\n"
            f"  ranks again {again.seconds:.1f} s in {again.megabytes:,.0f} MB; tables {tables:.1f} MB; "
            f"late by {late['late_ns'] / 1e6:.1f} ms\n"
            f"  report {report.seconds:.1f} s in {report.megabytes:,.0f} MB; page {page.stat().st_size / 1e6:.2f} MB",
            flush=True,
        )
        if peer:
            cost = measure([peer, "-c", _PEER, job])
            print(
                f"  HolisticTraceAnalysis {cost.seconds:.1f} s ({cost.seconds / first.seconds:.1f}x), "
                f"{cost.megabytes:,.0f} MB ({cost.megabytes / first.megabytes:.1f}x)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--ray", metavar="ADDRESS", help="read the ranks as Ray tasks")
    parser.add_argument("--peer-up-to", type=int, default=128, metavar="RANKS", help="it holds all ranks in memory")
    options = parser.parse_args()
    compileall.compile_dir(stepscope.__path__[0], quiet=1)  # as pip does for the peer
    for size in options.ranks:
        run(size, ["--ray", options.ray] if options.ray else [], peers_python() if size <= options.peer_up_to else None)


if __name__ == "__main__":
    main()
