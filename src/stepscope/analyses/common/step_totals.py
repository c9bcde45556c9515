"""Sums and percentiles over all steps, of which a long run has most only as totals."""

from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_SUMS = ("duration_ns", *(f"{phase}_ns" for phase in PHASES), "gc_ns")

# Like the table `folded_steps`, with a row of its own for each step that is in no total.
ALL_STEPS = f"""(
    FROM folded_steps UNION ALL BY NAME
    SELECT process, rank, kind, step AS first_step, step AS last_step, start_ns, end_ns, duration_ns AS slowest_ns,
           1 AS steps, steady::INT AS steady_steps, (steady AND clock = 'device')::INT AS on_device,
           {", ".join(f"CASE WHEN steady THEN {name} END AS {name}" for name in _SUMS)},
           CASE WHEN period_ns NOT NULL THEN samples END AS samples,
           (steady AND samples IS NULL)::INT AS without_samples, period_ns
    FROM (
        -- A server's calls overlap or leave gaps, so its rate goes by how soon the next one comes.
        SELECT *, CASE WHEN steady AND kind != 'call' THEN duration_ns
                       WHEN steady AND lead(steady) OVER in_turn THEN lead(start_ns) OVER in_turn - start_ns
                  END AS period_ns
        FROM steps WINDOW in_turn AS (PARTITION BY process ORDER BY start_ns)
    ) WHERE NOT folded
)"""


def percentiles(database: Database, shares: tuple[float, ...], where: str = "true") -> dict[str, list[int]]:
    """Give, for each kind, these percentiles of the steady steps, interpolated between neighbours."""

    def at(share: float) -> str:
        position = f"{share!r}::DOUBLE * (total - 1)"
        low, high = (f"min(ns) FILTER (up_to > {bound}({position}))" for bound in ("floor", "ceil"))
        return f"({low} + ({high} - {low}) * any_value({position} - floor({position})))::BIGINT"

    query = f"""
        SELECT kind, [{", ".join(map(at, shares))}] AS times FROM (
            SELECT *, sum(steps) OVER (PARTITION BY kind ORDER BY ns) AS up_to,
                   sum(steps) OVER (PARTITION BY kind) AS total
            FROM (
                SELECT kind, duration_ns AS ns, steps FROM folded_times WHERE {where}
                UNION ALL SELECT kind, duration_ns, 1 FROM steps WHERE steady AND NOT folded AND {where}
            )
        ) GROUP BY kind
    """
    return {row["kind"]: row["times"] for row in database.rows(query)}
