"""Did the machine keep a job from running? The summary, findings, stalls and `diff` all go by this rule.

A thread is also off the CPU while it sleeps, reads or waits for input. So only the time that its stacks show it
computing is held against its CPU time, and a call that is not known to compute is taken for a wait.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import StackFrame, StackTable
from stepscope.contract.criteria import GENERATED
from stepscope.costs import formulas  # noqa: F401  (registers the operators' names)
from stepscope.costs.model import BUILT_IN
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

MUCH_OF_THE_TIME = 0.25
_MUCH_OF_THE_STEP = 0.125
_TORCH_THAT_MAY_WAIT = re.compile(
    r"torch/(serialization|storage|hub|futures|multiprocessing|distributed|_inductor|utils/(data|tensorboard))"
)
_PLAIN_PYTHON = re.compile(
    r"abs|min|max|len|ord|chr|int|float|str|range|round|pow|sum|sorted"
    r"|isinstance|zip|enumerate|append|extend|split|strip|lower|items|keys|values"
)
_COMPUTING_MODULES = ("torch", "F", "nn", "np", "numpy", "math")
_READS_OR_WRITES = re.compile(r"load|save|file|memmap|txt")
_TENSOR_METHODS = ("operator", "backward", "apply", "item", "tolist", "half")


class Contention(NamedTuple):
    """How long one process computed in its mean steady step, and for how much of that time it had no core."""

    step_ns: float = 0
    computing_ns: float = 0  # a lower bound
    lost_ns: float = 0
    taken_by_others: float | None = None  # This is `share` where a busy machine is to blame for it.

    @property
    def share(self) -> float:
        return self.lost_ns / self.computing_ns if self.lost_ns else 0


def contention(database: Database, scope: Scope, process: Mapping[str, Any]) -> Contention:
    """Measure a row of `processes`. On a GPU nothing counts as lost, because there the thread waits for the device."""
    if not process["watched"] or process["device_name"] not in (None, "CPU"):
        return Contention()
    steps = f"FROM steps WHERE process = {process['process']:d} AND {scope.steady} AND cpu_ns IS NOT NULL"
    (mean,) = database.rows(f"SELECT avg(COLUMNS('^(duration|cpu|{'|'.join(PHASES)})_ns$')) {steps}")
    if mean["cpu_ns"] is None:
        return Contention()
    stacks, counts = StackTable(database, process["process"]), Counter[str]()
    sampled: dict[str, Counter[bool]] = defaultdict(Counter)
    for row in database.rows(
        f"""
        SELECT phase, stack, callee, sum(weight_ns) AS ns, count(*) AS samples FROM samples
        WHERE process = {process["process"]:d} AND worker IS NULL AND phase IN {PHASES}
              AND step IN (SELECT step {steps}) GROUP BY ALL
        """
    ):
        sampled[row["phase"]][is_computing(stacks[row["stack"]], row["callee"], row["phase"])] += row["ns"]
        counts[row["phase"]] += row["samples"]
    computing = sum(
        mean[f"{phase}_ns"] * _lower_bound(times[True] / max(times.total(), 1), counts[phase])
        for phase, times in sampled.items()
    )
    found = Contention(mean["duration_ns"], computing, max(computing - mean["cpu_ns"], 0))
    is_much = found.share >= MUCH_OF_THE_TIME and found.lost_ns >= _MUCH_OF_THE_STEP * found.step_ns
    return found._replace(taken_by_others=found.share) if is_much and not _may_starve_itself(process) else found


def share_taken_by_others(database: Database, scope: Scope, process: Mapping[str, Any]) -> float | None:
    """The share of its computing time that a busy machine took from a process, or None if the machine was not busy."""
    return None if _may_starve_itself(process) else contention(database, scope, process).taken_by_others


def kept_from_running(share: float) -> str:
    return (
        f"The program had to wait for a CPU core for {share:.0%} of its computing time, because of other processes, a "
        "CPU quota, or another thread that held the GIL."
    )


def is_computing(frames: Sequence[StackFrame], callee: str | None, phase: str | None) -> bool:
    """Whether a sampled stack was in code that waits for nothing but a core."""
    if not frames:
        return False
    innermost, parts = frames[-1], (callee or "").split(".")
    if innermost.is_users and (callee is None or _PLAIN_PYTHON.fullmatch(parts[-1])):
        return True
    if phase == "input":  # There even an operator can wait, for the pages of a mapped file.
        return False
    if not innermost.is_users:  # What a library's line was calling is not recorded.
        file = f"/{innermost.file}"
        if "/torch/" in file:
            return not _TORCH_THAT_MAY_WAIT.search(file)
        return "forward" in innermost.function or bool(re.search(GENERATED, file))
    if parts[0] in _COMPUTING_MODULES:
        return not _READS_OR_WRITES.search(parts[-1])
    return parts[-1] in _TENSOR_METHODS or (len(parts) > 1 and f"aten::{parts[-1]}" in BUILT_IN)


def _may_starve_itself(process: Mapping[str, Any]) -> bool:
    """Ranks are off the CPU while they wait for each other, and more threads than cores are the program's own doing."""
    return (process["world_size"] or 1) > 1 or (process["threads"] or 0) > (process["cores"] or math.inf)


def _lower_bound(share: float, samples: int) -> float:
    """The low end of Wilson's interval at one standard error, since a few samples can miss a sleep."""
    error = math.sqrt(share * (1 - share) * samples + 0.25)
    return (share * samples + 0.5 - error) / (samples + 1)
