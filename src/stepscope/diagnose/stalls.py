"""Says what caused each stall, from the most exact evidence that accounts for it.

Timers come first, then the sampled stack as `activities.py` classifies it, and then the recorded operators.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import StackTable, library_call
from stepscope.analyses.contention import is_computing, share_taken_by_others
from stepscope.contract.results import Located
from stepscope.contract.units import duration
from stepscope.contract.warnings import NOISY_STEPS, RING_OVERWRITTEN, WarningRow, warning
from stepscope.diagnose import activities
from stepscope.diagnose.activities import Activity
from stepscope.store.database import Database, Row

_MOST = 0.5  # A cause must account for this share of the extra time.
_MOSTLY_OFF_THE_CPU = 0.25
_NEARLY_ALL = 0.75
_BEYOND_NOISE = 4  # From this many times the usual step, on a quiet machine, it is a stall whatever the cause.
_STEPS_NAMED = 5
_LONG_SILENCE_NS = 160e6  # The sampler never sleeps this long.
# With the flight recorder it wakes once a step is late, which takes less than these two together.
_STEPS_OF_SILENCE = 1.6
_LEAST_SILENCE_NS = 20e6
_EARLY_RING_NS = 1e10  # The ring of a step that never ends was saved early in it, and need not explain more than this.
_RUNS_PYTHON = re.compile(r"autograd::|torch::autograd::|\w+$")  # These are a hook's node, or a function of the user's.
_WAITS_FOR_THE_GPU = re.compile(r"aten::(_local_scalar_dense|item|nonzero|copy_)$|cuda\w*Synchronize|cudaMemcpy")
_NOISE = "noise"
_PHASES_OF_THE_MODEL = ("forward", "backward", "optimizer")
# When ranks stall together, the cause is on the one that was not merely waiting.
_LEAST_TELLING = ("communication", _NOISE, "unknown", "blocked", "gpu")


class Stall(Located):
    """A step that was far slower than its neighbours, with its cause."""

    step: Annotated[int, "The step's number"]
    duration_ns: Annotated[int, "Its length, or how long it had lasted if it has not ended"]
    usual_ns: Annotated[int, "The median of its neighbours"]
    has_ended: Annotated[bool, "False if the job hangs in it, or died there"]
    phase: Annotated[str | None, "The phase with the most extra time"]
    rank: Annotated[int, "The rank that shows the cause best"]
    operators: Annotated[int | None, "The number of its operators that were recorded"]
    overwritten: Annotated[int | None, "The number of its operators that the flight recorder no longer held"]
    kind: Annotated[str, "The kind of cause, such as `gc`, `io` or `communication`"]
    cause: Annotated[str, "The cause in words"]
    operator: Annotated[str | None, "The operator with the most extra time, if the kind is `operator`"]
    ring: Annotated[str | None, "The flight recorder's file that holds it, within the run folder"]
    ranks: Annotated[int, "The number of ranks that stalled in this step"]


class _Cause(NamedTuple):
    kind: str
    words: str


_OTHER_RANKS = _Cause("communication", "waiting for other ranks")


def explain_stalls(database: Database, scope: Scope) -> tuple[list[Stall], list[WarningRow]]:
    rows = database.rows(
        """
        SELECT stalls.*, origin, watched, flight_recorder, threads, coalesce(world_size, 1) > 1 AS has_peers,
               coalesce(device_name, 'CPU') != 'CPU' AS on_gpu, (
                   SELECT coalesce(sum(duration_ns), 0) FROM compilations AS each
                   WHERE each.process = stalls.process AND each.start_ns BETWEEN stalls.start_ns AND stalls.end_ns
               ) AS compiling_ns
        FROM stalls JOIN processes USING (process) ORDER BY stalls.rank, process, step
        """
    )
    if not rows:
        return [], []
    processes = database.rows("FROM processes SEMI JOIN stalls USING (process)")
    stacks = {each["process"]: StackTable(database, each["process"]) for each in processes}
    taken = {each["process"]: share_taken_by_others(database, scope, each) for each in processes}
    # Ranks that stall in the same step are one stall, but processes of one rank are separate runs.
    are_separate_runs = len(stacks) > len({row["rank"] for row in rows})
    by_step = defaultdict(list)
    for row in rows:
        stall = _SlowStep(row, stacks[row["process"]]).explained(1 - (taken[row["process"]] or 0))
        by_step[row["process"] if are_separate_runs else 0, row["step"]].append(stall)
    found: list[Stall] = [{**max(alike, key=_how_telling), "ranks": len(alike)} for _, alike in sorted(by_step.items())]
    stalls = [each for each in found if each["kind"] != _NOISE]
    return stalls, list(_warnings(stalls, [each["step"] for each in found if each["kind"] == _NOISE]))


def _how_telling(stall: Stall) -> tuple[int, int]:
    kind = stall["kind"]
    return _LEAST_TELLING.index(kind) if kind in _LEAST_TELLING else len(_LEAST_TELLING), stall["duration_ns"]


def _warnings(stalls: list[Stall], noisy_steps: list[int]) -> Iterator[WarningRow]:
    if lost := sum(each["overwritten"] or 0 for each in stalls):
        message = "A stall's first operators were overwritten; a larger --flight-megabytes would have kept them."
        yield warning(RING_OVERWRITTEN, message, lost)
    if noisy_steps:
        named = ", ".join(map(str, noisy_steps[:_STEPS_NAMED]))
        others = " and others" if len(noisy_steps) > _STEPS_NAMED else ""
        message = (
            f"{'Steps' if len(noisy_steps) > 1 else 'Step'} {named}{others} took longer than usual, with no sign of a "
            "cause in the program. A busy machine does that, so this is not counted as a stall."
        )
        yield warning(NOISY_STEPS, message, len(noisy_steps))


class _SlowStep:
    """The evidence about one row of the table `stalls`."""

    def __init__(self, row: Row, stacks: StackTable) -> None:
        self._row, self._stacks = row, stacks
        self._frames = stacks[row["stack"]]
        self._callee: str | None = row["callee"] or activities.built_in_callee(self._frames)
        self._extra_ns: float = row["duration_ns"] - row["usual_ns"]

    def explained(self, share_of_a_core: float) -> Stall:
        row, frames = self._row, self._frames
        kind, cause = self._cause()
        if self._is_noise(kind, share_of_a_core):
            kind = _NOISE
        if kind == "input" and row["worker_stack"] is not None:
            frames, cause = self._stacks[row["worker_stack"]], f"{cause}, whose worker was slow"
        own = next((frame for frame in reversed(frames) if frame.is_users and kind != "gpu"), None)
        return {
            "step": row["step"],
            "duration_ns": row["duration_ns"],
            "usual_ns": row["usual_ns"],
            "has_ended": row["has_ended"],
            "phase": row["phase"],
            "rank": row["rank"],
            "operators": row["operators"],
            "overwritten": row["overwritten"],
            "kind": kind,
            "cause": cause,
            "file": own.file if own else None,
            "line": own.line if own else None,
            "function": own.function if own else None,
            "operator": row["operator"] if kind == "operator" else None,
            "ring": row["ring"] and f"processes/{row['origin']}/{row['ring']}",
            "ranks": 1,
        }

    def _cause(self) -> _Cause:
        row, frames, extra_ns = self._row, self._frames, self._extra_ns
        if self._explains("in_gc_ns", extra_ns):
            return self._of_activity(activities.collection_activity(self._callee))
        if self._explains("compiling_ns", extra_ns):
            return self._of_activity(Activity.COMPILING)
        hangs_in_a_loader = not row["has_ended"] and activities.is_in_data_loader(frames)
        if hangs_in_a_loader or (row["phase"] == "input" and self._explains("in_phase_ns", extra_ns)):
            return self._of_activity(Activity.INPUT)
        if row["has_ended"] and not self._explains("on_host_ns", extra_ns):
            return _Cause("gpu", f"the GPU's work in {row['phase']}, while the host ran as usual")
        if row["has_peers"] and activities.is_waiting_for_ranks(frames, self._callee):
            return _OTHER_RANKS
        activity = activities.evident_activity(frames, self._callee) if frames else None
        if activity is Activity.COMPILING or activity is Activity.IMPORTING:
            return self._of_activity(activity)
        if self._kept_the_sampler_out():
            if self._is_off_cpu(extra_ns):
                return _Cause("blocked", "the whole process was held up (stopped, swapping, or blocked with the GIL)")
            if not self._explains("in_operators_ns", extra_ns):
                return _Cause("python", f"Python held the GIL, in or shortly before {self._called() or 'this line'}")
        if activity:
            return self._of_activity(activity, self._called())
        if not row["has_ended"]:
            extra_ns = min(extra_ns, max(row["in_operators_ns"] or 0, row["in_collectives_ns"] or 0, _EARLY_RING_NS))
        return self._in_torch_or_python(extra_ns)

    def _in_torch_or_python(self, extra_ns: float) -> _Cause:
        row, frames, operator = self._row, self._frames, self._row["operator"]
        in_operators = self._explains("in_operators_ns", extra_ns)
        may_be_waiting = not (in_operators or activities.is_called_by_autograd(frames))
        if may_be_waiting and self._explains("in_collectives_ns", extra_ns):
            return _OTHER_RANKS
        in_one = in_operators and row["operator_ns"] - (row["operator_usual_ns"] or 0) >= _MOST * extra_ns
        if in_one and row["on_gpu"] and _WAITS_FOR_THE_GPU.match(operator):
            return _Cause("gpu", f"waiting for the GPU in {operator}")
        if self._is_off_cpu(extra_ns):
            if may_be_waiting and row["has_peers"] and row["phase"] == "backward":
                return _OTHER_RANKS
            where = _within("off the CPU", operator if in_one else self._called())
            return _Cause("blocked", f"{where} (blocked, stopped, or kept from a core or the GIL)")
        if in_one and _RUNS_PYTHON.match(operator) and frames and frames[-1].is_users:
            return _Cause("python", f"Python code inside {operator}")
        if in_one:
            return _Cause("operator", self._slow_operator())
        if in_operators:
            more = duration(row["in_operators_ns"])
            return _Cause("operator", f"{more} more in many operators, most of all {operator}")
        if not frames:
            return _Cause("unknown", f"extra time in the phase {row['phase']}" if row["phase"] else "unknown")
        is_torch = row["in_operators_ns"] is None and activities.may_be_torch(frames, self._callee)
        return self._of_activity(Activity.TORCH if is_torch else Activity.PYTHON, self._called())

    def _of_activity(self, activity: Activity, called: str | None = None) -> _Cause:
        return _Cause(activity.kind, _within(activity.words.format(callee=self._callee), called))

    def _explains(self, column: str, extra_ns: float) -> bool:
        return bool((self._row[column] or 0) >= _MOST * extra_ns)

    def _is_noise(self, kind: str, share_of_a_core: float) -> bool:
        """Whether a step that was only a few times too long did nothing but its usual work, with fewer cores."""
        row = self._row
        is_slight = row["has_ended"] and row["duration_ns"] * share_of_a_core < _BEYOND_NOISE * row["usual_ns"]
        has_a_cause = kind in ("gc", "compile", "gpu", "communication")
        if not (row["watched"] and is_slight) or row["ring"] or row["on_gpu"] or has_a_cause:
            return False
        # An operator's thread spins while it waits for another that has no core, so its CPU time grows too.
        may_have_spun = kind in ("operator", "unknown") and (row["threads"] or 1) > 1
        lacked_a_core = row["on_cpu_ns"] is not None and row["on_cpu_ns"] < _MOST * self._extra_ns
        if not (may_have_spun or lacked_a_core):
            return False
        if not self._frames:
            return row["phase"] in _PHASES_OF_THE_MODEL
        return is_computing(self._frames, row["callee"], row["phase"])

    def _kept_the_sampler_out(self) -> bool:
        """If so, its one sample shows where Python next let go of the GIL, and says little of what came before."""
        row, least = self._row, _LONG_SILENCE_NS
        if row["flight_recorder"]:
            least = min(least, _STEPS_OF_SILENCE * row["usual_ns"] + _LEAST_SILENCE_NS)
        return bool(row["watched"] and (row["unsampled_ns"] or 0) > max(least, _NEARLY_ALL * self._extra_ns))

    def _is_off_cpu(self, extra_ns: float) -> bool:
        row = self._row
        # On a GPU, the stepping thread always sleeps through backward.
        is_known = row["on_cpu_ns"] is not None and not (row["on_gpu"] and row["phase"] == "backward")
        return is_known and bool(row["on_cpu_ns"] < _MOSTLY_OFF_THE_CPU * extra_ns)

    def _slow_operator(self) -> str:
        row = self._row
        calls, usual_calls = row["operator_calls"], row["operator_usual_calls"]
        text = f"the operator {row['operator']} took {duration(row['operator_ns'])}"
        if calls > 1:
            text += f" in {calls:,} calls"
        if usual_calls is None:
            return text
        if not usual_calls:
            return f"{text}, and other steps do not call it"
        text += f", usually {duration(row['operator_usual_ns'])}"
        return text if usual_calls == calls else f"{text} in {usual_calls:,}"

    def _called(self) -> str | None:
        """Name the function that the user's line called."""
        if not (called := library_call(self._frames)):
            return None if self._callee == "operator" else self._callee
        module = (called.file or "").removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        if module == "module":  # Every layer is called through torch's module.py, so that says nothing.
            return None
        is_method = "." in called.function  # Its class then says enough.
        return called.function if is_method else f"{module}.{called.function}"


def _within(activity: str, function: str | None) -> str:
    return f"{activity} in {function}" if function else activity
