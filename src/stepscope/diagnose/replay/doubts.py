"""What a reader of a prediction should know about the replay behind it."""

from stepscope.analyses.scope import Scope, is_of_a_ring
from stepscope.analyses.table import Data
from stepscope.contract.warnings import (
    COLLECTIVES_AS_RECORDED,
    DEVICE_BEHIND,
    NO_STEPS,
    PARTLY_RECORDED,
    POOR_REPLAY,
    PROFILED_STEPS_ONLY,
    TOO_LARGE_TO_REPLAY,
    UNEVEN_STEPS,
    UNEXPLAINED_STALLS,
    warning,
)
from stepscope.diagnose.replay.simulation import Replay, share_collectives
from stepscope.diagnose.replay.stretch import WHOLE_STEP
from stepscope.store.database import Database, Row

_POOR_REPLAY = 0.05
_HOST_BOUND = 0.5
_UNEVEN = 1.15


def doubts(database: Database, scope: Scope, data: Data, before: list[Replay], after: list[Replay]) -> list[Row]:
    graphs, found = [run.graph for run in before], []
    on_host = sum(row["replay_ns"] for row in data["rows"] if row["on"] == "host" and row["phase"] != "input")
    ranks = database.value("SELECT max(greatest(world_size, rank + 1)) FROM processes")
    query = f"SELECT avg(duration_ns) / nullif(median(duration_ns), 0) FROM steps WHERE {scope.steady}"
    unevenness = database.value(query) or 1
    has_collectives = any(len(graph.collectives) for graph in graphs)
    for code, applies, message in (
        (NO_STEPS, not data["steps"], "The capture has no steps, so it is replayed whole, as one."),
        (
            UNEVEN_STEPS,
            unevenness > _UNEVEN,
            f"The mean step is {unevenness - 1:.0%} longer than the median, which these figures are. A cost that comes "
            "in only some steps is missing here; `summary` averages it in.",
        ),
        (
            POOR_REPLAY,
            abs(data["replay_error"]) > _POOR_REPLAY,
            f"The unchanged replay is {abs(data['replay_error']):.0%} off the measured step, so the model misses "
            "something. Go by the difference between the replay and the prediction, and take it as rough.",
        ),
        (
            UNEXPLAINED_STALLS,
            data["unexplained_ns"] > _POOR_REPLAY * data["step_ns"],
            f"Device work waits {data['unexplained_ns'] / 1e6:,.1f} ms a step for something that the capture lacks. "
            "The replay keeps those waits at their recorded lengths.",
        ),
        (
            DEVICE_BEHIND,
            any(run.is_device_behind for run in (*before, *after)),
            "The host runs ahead of the device, so steps are timed by when their device work is done.",
        ),
        (
            PROFILED_STEPS_ONLY,
            not (data["is_corrected"] or is_of_a_ring(database)) and on_host > _HOST_BOUND * data["replay_ns"],
            "Every step ran under a profiler, which slows the host. Without it the host's part is smaller, and the "
            "gains differ. `stepscope run` measures that and takes it out.",
        ),
        (
            TOO_LARGE_TO_REPLAY,
            any(graph.stretch.is_too_large for graph in graphs),
            "A step has over a million events, so only its phases are replayed.",
        ),
        (
            PARTLY_RECORDED,
            any((graph.stretch.steps.share < WHOLE_STEP).any() for graph in graphs),
            "The window holds only part of a step, which stands for the whole.",
        ),
        (
            COLLECTIVES_AS_RECORDED,
            has_collectives and (len(graphs) < max(ranks, 2) or not share_collectives(graphs)),
            "Not every rank's collectives could be replayed together, so their times still include waiting for others.",
        ),
    ):
        if applies:
            found.append(warning(code, message))
    return found
