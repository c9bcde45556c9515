"""Do the runs differ in something other than the program?"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stepscope.analyses.common.scope import Scope
from stepscope.contract.warnings import DIFFERENT_SETTING, RANKS_AS_RUNS, WarningRow, code_for, warning
from stepscope.store.database import Database, Row

_FIRST_OPERATORS = 8
_SUBJECTS = {
    "device": "device",
    "processor": "host processor",
    "threads": "number of threads",
    "ranks": "number of ranks",
    "torch": "torch version",
    "recorder": "recorder, and with it the overhead",
    "kind": "kind of step",
    "batch_size": "batch size",
}


class RunSetup(NamedTuple):
    """What a run was made with, as far as its capture tells."""

    # This has the keys of _SUBJECTS, with None for what is unknown.
    facts: Row
    # These are the input shapes of forward's first operators, by name and in order.
    shapes: dict[str, set[str]]
    first_rank: int = 0


def read_setup(database: Database, scope: Scope) -> RunSetup:
    (facts,) = database.rows(
        f"""
        SELECT string_agg(DISTINCT device_name, ' and ' ORDER BY device_name) AS device, min(cpu_name) AS processor,
               max(threads) AS threads, greatest(max(world_size), count(DISTINCT rank)) AS ranks,
               min(torch_version) AS torch,
               min(CASE WHEN watched THEN 'stepscope' ELSE coalesce(tool, 'torch.profiler') END) AS recorder,
               (SELECT quantile_disc(samples, 0.5) FROM steps WHERE {scope.steady}) AS batch_size,
               EXISTS (FROM device_events) AS has_device_work
        FROM processes
        """
    )
    if not facts.pop("has_device_work") and facts["recorder"] == "torch.profiler":
        # A trace lists the GPUs that it could see, used or not.
        facts["device"] = "CPU"
    first = database.rows(
        f"""
        SELECT name, shapes FROM events
        WHERE kind = 'operator' AND phase = 'forward' AND regexp_matches(shapes, '[0-9]') AND {scope.recorded}
        QUALIFY row_number() OVER (PARTITION BY process, step ORDER BY start_ns, id) <= {_FIRST_OPERATORS}
        ORDER BY process, start_ns, id
        """
    )
    shapes: dict[str, set[str]] = defaultdict(set)
    for row in first:
        shapes[row["name"]].add(row["shapes"])
    return RunSetup(facts | {"kind": scope.kind}, shapes, database.value("SELECT min(rank) FROM processes"))


def differences(before: Sequence[RunSetup], after: Sequence[RunSetup]) -> list[WarningRow]:
    """Warn of each difference in set-up, between the sides or among the runs of one."""
    found = []
    for key, subject in _SUBJECTS.items():
        old, new = ({str(run.facts[key]) for run in side if run.facts[key] is not None} for side in (before, after))
        if len(old | new) > 1:
            found.append(_differ(key, subject, old, new))
    if any(len({run.first_rank for run in side}) > 1 for side in (before, after)):
        message = (
            "One side's runs are of different ranks. Ranks of one job share its noise, so the interval would be too "
            "narrow: put them in one folder, and name that."
        )
        found.append(warning(RANKS_AS_RUNS, message))
    return found + _shapes(before, after)


def _shapes(before: Sequence[RunSetup], after: Sequence[RunSetup]) -> list[WarningRow]:
    """The first operator that both sides have sees the model's input. Batches of varying length need only overlap."""
    for name in dict.fromkeys(name for run in before for name in run.shapes):
        old, new = ({each for run in side for each in run.shapes.get(name, ())} for side in (before, after))
        if new:
            return [] if old & new else [_differ("shapes", f"input shapes of {name}", {min(old)}, {min(new)})]
    return []


def _differ(key: str, subject: str, old: set[str], new: set[str]) -> WarningRow:
    before, after = (" or ".join(sorted(values)) or "unknown" for values in (old, new))
    return warning(code_for(DIFFERENT_SETTING, key), f"The sides differ in {subject}: {before} before, {after} after.")
