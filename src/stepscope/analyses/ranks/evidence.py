"""Two ways to measure how late each rank is: by its own work in every step, and by the waits in recorded ones."""

import numpy as np

from stepscope.analyses.ranks.lateness import Lateness, agreed, among_partners, matrices, over_peers
from stepscope.analyses.ranks.matching import LATEST
from stepscope.store.arrays import Array
from stepscope.store.database import Database, literal
from stepscope.store.schema import PHASES

_MOST_CELLS = 1_000_000


def own_work(database: Database, kind: str) -> str:
    """A query for each steady step's time by phase, less what may have been spent waiting for other ranks."""
    if database.value("SELECT bool_and(device_name = 'CPU') FROM processes"):
        # Autograd's engine computes and waits under one frame, so of backward only the hooks are known to be work.
        parts = {phase: f"{phase}_ns - coalesce(sum(waiting_ns) FILTER (phase = '{phase}'), 0)" for phase in PHASES} | {
            "backward": "coalesce(sum(hook_ns), 0)"
        }
    else:  # a GPU waits where the collective is, which no stack shows
        busy = database.value("SELECT list(DISTINCT phase) FROM collectives WHERE step IS NOT NULL") or PHASES[1:]
        parts = {phase: "0" if phase in (*busy, "backward") else f"{phase}_ns" for phase in PHASES}
    phases = ", ".join(f"({part})::BIGINT AS {phase}" for phase, part in parts.items())
    return f"""(
        SELECT rank, step, duration_ns, cpu_ns, {phases}
        FROM {LATEST.format(table="steps")} LEFT JOIN (SELECT * EXCLUDE (rank) FROM step_samples) USING (process, step)
        WHERE steady AND kind = {literal(kind)}
        GROUP BY rank, step, duration_ns, cpu_ns, {", ".join(f"{phase}_ns" for phase in PHASES)}
    )"""


def by_own_work(
    database: Database, kind: str, step_ns: float, islands: dict[int, int]
) -> tuple[Lateness | None, dict[int, float]]:
    """And by rank, how much more CPU time it uses than its peers, where that says something."""
    cells = database.value("SELECT count(*) FROM steps WHERE steady")
    # Chosen by hash, since every Nth step could fall in with the program's own rhythm.
    found = database.arrays(
        f"""
        SELECT rank, step, {" + ".join(PHASES)} AS own, duration_ns, coalesce(cpu_ns, 0) AS cpu_ns
        FROM {own_work(database, kind)} WHERE hash(step) % {cells // _MOST_CELLS + 1} = 0
        """
    )
    if not (grid := matrices(*found.values())):
        return None, {}
    ranks, steps, own, duration, on_cpu = grid
    # A slow rank that nobody waits for is no straggler.
    excess = among_partners(
        lambda rows: agreed(over_peers(own[rows]), -over_peers((duration - own)[rows])), ranks, islands
    )
    is_telling = on_cpu.any() and database.value("SELECT bool_and(device_name = 'CPU') FROM processes")
    more_cpu = dict(zip(ranks.tolist(), over_peers(on_cpu).mean(axis=1).tolist(), strict=True)) if is_telling else {}
    return Lateness("steps", ranks, steps, excess, step_ns), more_cpu


def by_waits(
    columns: dict[str, Array], step_ns: float, islands: dict[int, int], more_cpu: dict[int, float]
) -> Lateness | None:
    """Waiting that computation hides costs nothing, so the peers must both wait longer and stand idle longer."""
    if not (grid := matrices(columns["rank"], columns["step"], columns["waited"], columns["blocking"])):
        return None
    ranks, steps, waited, blocked = grid
    excess = among_partners(lambda rows: agreed(-over_peers(waited[rows]), -over_peers(blocked[rows])), ranks, islands)
    if more_cpu:  # the few steps of a window are noisy on a CPU, so the whole run must bear them out
        excess = agreed(excess, np.array([[more_cpu.get(rank, 0)] for rank in ranks.tolist()]))
    return Lateness("collectives", ranks, steps, excess, step_ns)
