"""How long does text generation take to its first token, and for each one after?"""

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import COUNTED
from stepscope.store.database import Database, Row


def generation(database: Database, kinds: list[Row]) -> Row | None:
    """`kinds` are the summary's. Waiting for a loader's batch is not counted towards the first token."""
    prefill, decode = (next((row for row in kinds if row["kind"] == kind), {}) for kind in ("prefill", "decode"))
    if not (prefill or decode):
        return None
    (first,) = database.rows(
        """
        SELECT median(duration_ns - input_ns)::BIGINT AS time_to_first_token_ns,
               quantile_cont(duration_ns - input_ns, 0.95)::BIGINT AS time_to_first_token_p95_ns,
               bool_or(warmup) AS first_token_is_cold, bool_or(recorded > 0) AS first_token_is_profiled
        FROM steps WHERE kind = 'prefill' AND steady
        """
    )
    return {
        "prefill_steps": prefill.get("steps", 0),
        "decode_steps": decode.get("steps", 0),
        **first,
        "time_per_token_ns": decode.get("step_ns"),
        "time_per_token_p95_ns": decode.get("step_p95_ns"),
        "tokens_per_second": decode.get("samples_per_second"),
        "between_ns": _between_generations(database) if is_watched(database) else None,
    }


def _between_generations(database: Database) -> int | None:
    """Time from the first step to the last that is in no step, on the rank that has most."""
    between: int | None = database.value(
        f"""
        SELECT max(ns)::BIGINT FROM (
            SELECT coalesce(sum(duration_ns) FILTER (step IS NULL AND {COUNTED}), 0) AS ns
            FROM phases JOIN (
                SELECT process, min(start_ns) AS first_ns, max(end_ns) AS last_ns FROM steps GROUP BY process
            ) USING (process)
            WHERE start_ns >= first_ns AND start_ns < last_ns GROUP BY process
        )
        """
    )
    return between
