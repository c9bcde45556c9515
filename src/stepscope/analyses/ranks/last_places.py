"""Where each rank last was, in a job that failed, hangs, or is still running."""

from typing import Annotated

from stepscope.contract.results import Located, Phase
from stepscope.store.database import Database

_LATEST_OF_EACH_RANK = """(
    SELECT last_places.*, ending FROM last_places JOIN processes USING (process)
    QUALIFY process = arg_max(process, (start_ns, process)) OVER (PARTITION BY last_places.rank)
)"""


class LastPlace(Located):
    """A place at which some ranks were last seen."""

    steps: Annotated[int, "How many steps they had finished"]
    phase: Phase
    waits_in: Annotated[str | None, "The call in which they waited for other ranks"]
    finished: Annotated[bool, "Whether they ended their logs, which a killed or running process has not"]
    error: Annotated[str | None, "The class of the exception that ended them"]
    run_has_ended: Annotated[bool, "Whether the launcher saw the job end"]
    ranks: Annotated[list[int], "The ranks"]
    time_ns: Annotated[int, "When the earliest of them was last seen"]
    still_ns: Annotated[int, "For how long none of their stacks had changed"]


def last_places(database: Database) -> list[LastPlace]:
    """List nothing if all ended well. The odd ones out come first, since the others usually wait for them."""
    ended_well = "finished AND coalesce(error, '') = '' AND coalesce(ending, 'exit status 0') = 'exit status 0'"
    if not database.value(f"SELECT bool_or(({ended_well}) IS NOT TRUE) FROM {_LATEST_OF_EACH_RANK}"):
        return []
    places = database.rows_as(
        LastPlace,
        f"""
        SELECT steps, phase, file, line, function, waits_in, finished, error, ending IS NOT NULL AS run_has_ended,
               list(rank ORDER BY rank) AS ranks, min(time_ns) AS time_ns, min(coalesce(still_ns, 0)) AS still_ns
        FROM {_LATEST_OF_EACH_RANK} GROUP BY ALL
        """,
    )
    return sorted(places, key=lambda row: (bool(row["waits_in"]), len(row["ranks"]), row["time_ns"], row["ranks"]))
