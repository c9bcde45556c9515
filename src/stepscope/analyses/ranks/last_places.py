"""Where each rank last was, in a job that failed, hangs, or is still running."""

from collections import defaultdict

from stepscope.store.database import Database, Row

_PLACE = ("steps", "phase", "file", "line", "function", "waits_in", "finished", "error", "run_has_ended")


def last_places(database: Database) -> list[Row]:
    """Ranks at one place share a row. The odd ones out come first, since the others usually wait for them."""
    rows = database.rows(
        """
        SELECT last_places.*, ending, ending IS NOT NULL AS run_has_ended
        FROM last_places JOIN processes USING (process)
        QUALIFY process = arg_max(process, (start_ns, process)) OVER (PARTITION BY last_places.rank)
        ORDER BY last_places.rank
        """
    )
    if all(row["finished"] and not row["error"] and row["ending"] in (None, "exit status 0") for row in rows):
        return []
    alike = defaultdict(list)
    for row in rows:
        alike[tuple(row[key] for key in _PLACE)].append(row)
    places = [
        dict(zip(_PLACE, place, strict=True))
        | {
            "ranks": [row["rank"] for row in members],
            "time_ns": min(row["time_ns"] for row in members),
            "still_ns": min(row["still_ns"] or 0 for row in members),
        }
        for place, members in alike.items()
    ]
    return sorted(places, key=lambda row: (bool(row["waits_in"]), len(row["ranks"]), row["time_ns"]))
