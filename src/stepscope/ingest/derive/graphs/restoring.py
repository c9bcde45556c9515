"""Matches a recording's replays with its graph captures, and says what was left unmatched."""

from stepscope.contract.warnings import (
    GRAPH_CAPTURE_UNUSED,
    GRAPH_KERNELS_UNMATCHED,
    GRAPH_MATCHED_BY_ORDER,
    GRAPH_PADDED,
)
from stepscope.ingest.derive.graphs.captured import captured_graphs
from stepscope.ingest.derive.graphs.grafting import graft
from stepscope.ingest.derive.graphs.matching import Match, match_replays, replayed_work
from stepscope.ingest.derive.host import Host
from stepscope.ingest.derive.launches import Launches


def restore_operators(host: Host, launches: Launches) -> tuple[Host, Launches]:
    recording = host.recording
    if recording.graph_captures is None:
        return host, launches
    replayed = len(replayed_work(host, launches))
    if not replayed:
        message = "A graph capture was given, but no kernel here is recorded as part of a graph's replay."
        recording.warn(GRAPH_CAPTURE_UNUSED, 1, message)
        return host, launches
    graphs = [graph for capture in recording.graph_captures for graph in captured_graphs(capture)]
    if not graphs:
        rank = "" if recording.process.rank is None else f" (rank {recording.process.rank})"
        message = f"Replayed kernels keep no operator: no graph was captured for {recording.process.origin}{rank}."
        recording.warn(GRAPH_KERNELS_UNMATCHED, replayed, f"{message} Give a folder with each rank's capture.")
        return host, launches
    matches, left = match_replays(host, launches, graphs)
    for reason, _ in left.most_common(1):
        message = f"Replayed kernels keep no operator, because the graph capture does not fit them: {reason}."
        recording.warn(GRAPH_KERNELS_UNMATCHED, left.total(), message)
    recording.warn(
        GRAPH_MATCHED_BY_ORDER,
        _kernels([match for match in matches if not match.is_proven]),
        "The capture does not name its kernels, so replayed ones got their operators by order. Their number and kinds "
        "agree, and no name contradicts it.",
    )
    recording.warn(
        GRAPH_PADDED,
        _kernels([match for match in matches if match.is_padded]),
        "Replayed kernels have the shapes of the next larger batch that was captured, to which a server pads.",
    )
    return graft(host, launches, matches) if matches else (host, launches)


def _kernels(matches: list[Match]) -> int:
    return sum(len(match.nodes) * len(match.calls) for match in matches)
