"""How long does text generation take to its first token, and for each one after?"""

from typing import Annotated, TypedDict

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.steps import StepsOfKind
from stepscope.store.database import Database

# The time between the first step and the last that belongs to no step, on the rank that has most of it.
_BETWEEN_GENERATIONS = f"""
    SELECT max(ns)::BIGINT FROM (
        SELECT coalesce(sum(duration_ns) FILTER (step IS NULL AND {COUNTED}), 0) AS ns
        FROM phases JOIN (
            SELECT process, min(start_ns) AS first_ns, max(end_ns) AS last_ns FROM steps GROUP BY process
        ) USING (process)
        WHERE start_ns >= first_ns AND start_ns < last_ns GROUP BY process
    )
"""


class _FirstToken(TypedDict):
    time_to_first_token_ns: Annotated[int | None, "The median steady prefill step, without the wait for a loader"]
    time_to_first_token_p95_ns: Annotated[int | None, "The 95th percentile of the same"]
    first_token_is_cold: Annotated[bool | None, "Whether that figure had to come from the model's first call"]
    first_token_is_profiled: Annotated[bool | None, "Whether it had to come from a window"]


class GenerationTimes(_FirstToken):
    """The speed of text generation."""

    prefill_steps: Annotated[int, "How many prompts were read"]
    decode_steps: Annotated[int, "How many steps made a further token"]
    time_per_token_ns: Annotated[int | None, "The median steady decode step"]
    time_per_token_p95_ns: Annotated[int | None, "The 95th percentile of the same"]
    tokens_per_second: Annotated[float | None, "Throughput in decode, over the whole batch"]
    between_ns: Annotated[int | None, "The time between generations, which is in no step"]


def generation_times(database: Database, kinds: list[StepsOfKind]) -> GenerationTimes | None:
    by_kind = {each["kind"]: each for each in kinds}
    prefill, decode = by_kind.get("prefill"), by_kind.get("decode")
    if not (prefill or decode):
        return None
    (first_token,) = database.rows_as(
        _FirstToken,
        """
        SELECT median(duration_ns - input_ns)::BIGINT AS time_to_first_token_ns,
               quantile_cont(duration_ns - input_ns, 0.95)::BIGINT AS time_to_first_token_p95_ns,
               bool_or(warmup) AS first_token_is_cold, bool_or(recorded > 0) AS first_token_is_profiled
        FROM steps WHERE kind = 'prefill' AND steady
        """,
    )
    return {
        "prefill_steps": prefill["steps"] if prefill else 0,
        "decode_steps": decode["steps"] if decode else 0,
        **first_token,
        "time_per_token_ns": decode["step_ns"] if decode else None,
        "time_per_token_p95_ns": decode["step_p95_ns"] if decode else None,
        "tokens_per_second": decode["samples_per_second"] if decode else None,
        "between_ns": database.value(_BETWEEN_GENERATIONS) if is_watched(database) else None,
    }
