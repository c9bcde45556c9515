"""How much of a compiled step goes to the right modules, and how near are its FLOPs to eager mode's?

    python benchmarks/compiled/attribution.py benchmarks/compiled/models.py gpt

The truth is what Inductor itself knows while it generates code. A kernel counts as right by the overlap of its shares
with the true ones, together with the wrapper's time just before it. Other time in forward or backward counts as wrong.

Under checkpointing Inductor knows no module for attention, which therefore counts as wrong. A compiled model can really
have more FLOPs, as when its attention is given a mask and so cannot skip the future.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import stepscope

_IN_THE_MODEL = "phase IN ('forward', 'backward')"


def record(folder: Path, *program: str) -> stepscope.Profile:
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path}
    environment |= {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    command = [sys.executable, "-m", "stepscope", "run", "--no-report", "--force", "-o", str(folder), *program]
    subprocess.run(command, check=True, env=environment, capture_output=True, timeout=1500)
    return stepscope.load(folder)


def right_share(run: stepscope.Profile, truth: dict[str, list[tuple[str, dict[str, int]]]]) -> tuple[float, float]:
    """Return the time that is right as a share of the kernels' time, and of forward and backward as a whole."""
    shares: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for row in run.sql("SELECT event, path, sum(share) AS share FROM compiled_parts GROUP BY ALL").rows:
        shares[row["event"]][row["path"] or ""] = row["share"]
    kernels = run.sql(
        """
        SELECT kernel.id, kernel.name, kernel.step, kernel.phase, kernel.start_ns + kernel.duration_ns - coalesce(
            lag(kernel.start_ns + kernel.duration_ns) OVER (PARTITION BY graph.id ORDER BY kernel.start_ns),
            graph.start_ns
        ) AS duration_ns
        FROM events kernel JOIN events graph ON graph.id = kernel.parent AND graph.name LIKE '## Call%'
        WHERE kernel.id IN (SELECT event FROM compiled_parts) ORDER BY kernel.start_ns
        """
    ).rows
    waiting, right = {}, 0.0
    for kernel in kernels:
        left = waiting.setdefault((kernel["step"], kernel["phase"]), list(truth[kernel["phase"]]))
        name = kernel["name"].rpartition("::")[2]
        position = next((at for at, (each, _) in enumerate(left) if name in each.split(".")), None)
        weights = {} if position is None else left.pop(position)[1]
        overlap = sum(
            min(shares[kernel["id"]].get(path, 0), it / sum(weights.values())) for path, it in weights.items()
        )
        right += overlap * kernel["duration_ns"]
    whole = run.sql(
        f"SELECT sum(duration_ns) AS ns FROM phases WHERE {_IN_THE_MODEL} AND step IN (SELECT step FROM events)"
    )
    return right / sum(each["duration_ns"] for each in kernels), right / whole.rows[0]["ns"]


def flops_of_a_step(run: stepscope.Profile) -> float:
    query = f"SELECT sum(flops - recomputed_flops) / count(DISTINCT step) AS flops FROM costs WHERE {_IN_THE_MODEL}"
    return float(run.sql(query).rows[0]["flops"])


def main(folder: Path, program: list[str]) -> None:
    compiled = record(folder / "compiled", *program, f"truth={folder / 'truth.json'}")
    eager = record(folder / "eager", *program, "eager")
    of_kernels, of_step = right_share(compiled, json.loads((folder / "truth.json").read_text()))
    difference = flops_of_a_step(compiled) / flops_of_a_step(eager) - 1
    print(f"right: {of_kernels:.1%} of the kernels' time, {of_step:.1%} of the step; FLOPs {difference:+.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.environ.get("KEEP_IN", scratch)), sys.argv[1:])
