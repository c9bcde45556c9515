"""How many of the tokens that a step computes on are real, and not padding?"""

from typing import Annotated, TypedDict

from stepscope.analyses.common.scope import Scope
from stepscope.store.database import Database, literal


class TokenUse(TypedDict):
    """The batches of the inspected steps, in one process."""

    per_step: Annotated[float, "The positions in a step's batches, padding included"]
    useful_per_step: Annotated[float, "Those that are no padding"]
    useful_per_second: Annotated[float, "The same for each second of the mean step"]


def token_use(database: Database, scope: Scope) -> TokenUse | None:
    """Without any padding, a batch of tokens cannot be told from another table of whole numbers."""
    if scope.kind in (None, "decode") or not scope.mean_step_ns:
        return None
    rows = database.rows_as(
        TokenUse,
        f"""
        SELECT avg(positions) AS per_step, avg(useful) AS useful_per_step,
               avg(useful) * 1e9 / {scope.mean_step_ns:d} AS useful_per_second
        FROM (
            SELECT sum(sequences * length) AS positions, sum("real") AS useful
            FROM padding JOIN steps USING (process, step)
            WHERE are_tokens AND kind = {literal(scope.kind or "")} GROUP BY process, step
        ) HAVING avg(useful) < avg(positions)
        """,
    )
    return rows[0] if rows else None
