"""One variant's part of the result."""

from collections.abc import Sequence

from stepscope.benchmarking.figures import Rounds, ratio_figures, time_figures
from stepscope.benchmarking.operators import Key
from stepscope.benchmarking.result import Row, Warn
from stepscope.benchmarking.timing import Timer
from stepscope.contract.warnings import OPERATORS_SLOWED


def warn_of_slow_tables(described: dict[str, Row], warn: Warn) -> None:
    slowed = [
        f"{name} {direction}"
        for name, variant in described.items()
        for direction in ("forward", "backward")
        if (figures := variant[direction])
        and sum(row["self_cpu_ns"] for row in figures["operators"] or ()) > 2 * figures["median_ns"]
    ]
    if slowed:
        cause = "The profiler or a busy machine made operators take over twice the timed median"
        warn(OPERATORS_SLOWED, f"{cause}: {', '.join(slowed)}.")


def described_variant(timers: Sequence[Timer], position: int, items: float | None, tables: dict[Key, list[Row]]) -> Row:
    timer = timers[position]
    items = timer.variant.batch_size if items is None else int(items) if items == int(items) else float(items)
    described: Row = {"items_per_call": items, "calls_per_sample": timer.calls_per_sample}
    for direction in ("forward", "backward", "total"):
        described[direction] = None
        if rounds := _rounds(timer, direction):
            baseline = _rounds(timers[0], direction) if position else None
            figures = time_figures(rounds, items) | ratio_figures(rounds, baseline)
            described[direction] = figures | {"operators": tables.get((position, direction))}
    return described


def _rounds(timer: Timer, direction: str) -> Rounds | None:
    if direction != "forward" and not timer.variant.runs_backward:
        return None
    return [[getattr(sample, direction) for sample in samples] for samples in timer.rounds]
