"""Says what caused each stall, from the most exact evidence that accounts for it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, TypedDict

from stepscope.analyses.common.scope import main_scope
from stepscope.analyses.common.stacks import StackFrame, StackTable, library_call
from stepscope.analyses.contention import is_computing, share_taken_by_others
from stepscope.analyses.table import Data
from stepscope.contract.results import SourceFile, SourceFunction, SourceLine
from stepscope.contract.warnings import NOISY_STEPS, RING_OVERWRITTEN, warning
from stepscope.diagnose.activities import built_in_callee, evident_activity, may_be_torch
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.wording import ms
from stepscope.ingest.derive.tables.ranks import waits_for_ranks
from stepscope.store.database import Database, Row

_MOST = 0.5  # of the extra time, which a cause must account for
_MOSTLY_OFF_THE_CPU = 0.25
_NEARLY_ALL = 0.75
_BEYOND_NOISE = 4  # times the usual step, from which it is a stall whatever the cause, on a quiet machine
_STEPS_NAMED = 5
# More than the sampler ever sleeps; and with the flight recorder, more than it takes a step to be late.
_LONG_SILENCE_NS, _STEPS_OF_SILENCE, _LEAST_SILENCE_NS = 160e6, 1.6, 20e6
_RUNS_PYTHON = re.compile(r"autograd::|torch::autograd::|\w+$")  # a hook's node, or a function of the user's
_WAITS_FOR_THE_GPU = re.compile(r"aten::(_local_scalar_dense|item|nonzero|copy_)$|cuda\w*Synchronize|cudaMemcpy")
_BY_ACTIVITY = {
    Activity.COMPILING: ("compile", "torch.compile was compiling"),
    Activity.IMPORTING: ("import", "an import"),
    Activity.IO: ("io", "input or output (I/O)"),
    Activity.SLEEP: ("sleep", "a sleep or wait"),
    Activity.NUMPY: ("python", "Python, in NumPy or another library"),
    Activity.PYTHON: ("python", "Python code"),
    Activity.TRACEBACKS: ("python", "Python, formatting a traceback"),
}
_NOISE = "noise"
_OF_THE_MODEL = ("forward", "backward", "optimizer")
# When ranks stall together, the cause is on the one that was not merely waiting.
_LEAST_TELLING = ("communication", _NOISE, "unknown", "blocked", "gpu")
_KEYS = ("step", "duration_ns", "usual_ns", "has_ended", "phase", "rank", "operators", "overwritten")


class Stall(TypedDict):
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
    file: SourceFile
    line: SourceLine
    function: SourceFunction
    operator: Annotated[str | None, "The operator with the most extra time, if the kind is `operator`"]
    ring: Annotated[str | None, "The flight recorder's file that holds it, within the run folder"]
    ranks: Annotated[int, "The number of ranks that stalled in this step"]


def stalls(database: Database) -> Data:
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
    stacks = {process: StackTable(database, process) for process in {row["process"] for row in rows}}
    runs_of_a_rank = len({row["process"] for row in rows}) > len({row["rank"] for row in rows})
    taken = _taken_by_others(database) if rows else {}
    by_step = defaultdict(list)
    for row in rows:
        row["share_of_a_core"] = 1 - (taken[row["process"]] or 0)
        by_step[row["process"] * runs_of_a_rank, row["step"]].append(_described(row, stacks[row["process"]]))
    found = [max(alike, key=_how_telling) | {"ranks": len(alike)} for _, alike in sorted(by_step.items())]
    noisy = [each["step"] for each in found if each["kind"] == _NOISE]
    found = [each for each in found if each["kind"] != _NOISE]
    lost = sum(each["overwritten"] or 0 for each in found)
    message = "A stall's first operators were overwritten; a larger --flight-megabytes would have kept them."
    warnings = [warning(RING_OVERWRITTEN, message, lost)] if lost else []
    return {"stalls": found, "warnings": warnings + _noise_warnings(noisy)}


def _taken_by_others(database: Database) -> dict[int, float | None]:
    scope, processes = main_scope(database), database.rows("FROM processes SEMI JOIN stalls USING (process)")
    return {each["process"]: share_taken_by_others(database, scope, each) for each in processes}


def _noise_warnings(steps: list[int]) -> list[Row]:
    if not steps:
        return []
    named = ", ".join(map(str, steps[:_STEPS_NAMED])) + " and others" * (len(steps) > _STEPS_NAMED)
    message = (
        f"Step{'s' * (len(steps) > 1)} {named} took longer than usual, with no sign of a cause in the program. A busy "
        "machine does that, so it is not counted as a stall."
    )
    return [warning(NOISY_STEPS, message, len(steps))]


def _how_telling(stall: Row) -> tuple[int, int]:
    kind = stall["kind"]
    return _LEAST_TELLING.index(kind) if kind in _LEAST_TELLING else len(_LEAST_TELLING), stall["duration_ns"]


def _described(stall: Row, stacks: StackTable) -> Row:
    frames = stacks[stall["stack"]]
    kind, cause = _cause(stall, frames, stall["callee"] or built_in_callee(frames))
    if _is_noise(stall, kind, frames):
        kind = _NOISE
    if kind == "input" and stall["worker_stack"] is not None:
        frames, cause = stacks[stall["worker_stack"]], f"{cause}, whose worker was slow"
    own = next((frame for frame in reversed(frames) if frame.is_users and kind != "gpu"), None)
    return {
        **{key: stall[key] for key in _KEYS},
        "kind": kind,
        "cause": cause,
        "file": own and own.file,
        "line": own and own.line,
        "function": own and own.function,
        "operator": stall["operator"] if kind == "operator" else None,
        "ring": stall["ring"] and f"processes/{stall['origin']}/{stall['ring']}",
    }


def _is_noise(stall: Row, kind: str, frames: Sequence[StackFrame]) -> bool:
    """Whether a step that was only a few times too long did nothing but its usual work, with fewer cores."""
    is_slight = (
        stall["has_ended"] and stall["duration_ns"] * stall["share_of_a_core"] < _BEYOND_NOISE * stall["usual_ns"]
    )
    if not (stall["watched"] and is_slight) or stall["ring"] or kind in ("gc", "compile", "gpu", "communication"):
        return False
    # An operator's thread spins while it waits for another that has no core, so its CPU time grows too.
    may_have_spun = kind in ("operator", "unknown") and (stall["threads"] or 1) > 1 and not stall["on_gpu"]
    extra = stall["duration_ns"] - stall["usual_ns"]
    lacked_a_core = stall["on_cpu_ns"] is not None and stall["on_cpu_ns"] < _MOST * extra and not stall["on_gpu"]
    computed = is_computing(frames, stall["callee"], stall["phase"]) if frames else stall["phase"] in _OF_THE_MODEL
    return bool(may_have_spun or lacked_a_core) and computed


def _cause(stall: Row, frames: Sequence[StackFrame], callee: str | None) -> tuple[str, str]:
    extra = stall["duration_ns"] - stall["usual_ns"]

    def explains(key: str) -> bool:
        return bool((stall[key] or 0) >= _MOST * extra)

    if explains("in_gc_ns"):
        return "gc", "garbage collection" + f" in {callee}" * (callee or "").endswith("collect")
    if explains("compiling_ns"):
        return _BY_ACTIVITY[Activity.COMPILING]
    is_loading = any("torch/utils/data/" in (frame.file or "") for frame in frames)
    if (stall["phase"] == "input" and explains("in_phase_ns")) or (is_loading and not stall["has_ended"]):
        return "input", "waiting for input from the DataLoader"
    if stall["has_ended"] and not explains("on_host_ns"):
        return "gpu", f"the GPU's work in {stall['phase']}, while the host ran as usual"
    if stall["has_peers"] and _waits_for_ranks(frames, callee):
        return "communication", "waiting for other ranks"
    activity = evident_activity(frames, callee) if frames else None
    if _kept_the_sampler_out(stall) and activity not in (Activity.COMPILING, Activity.IMPORTING):
        if _is_off_cpu(stall, extra):
            return "blocked", "the whole process was held up (stopped, swapping, or blocked with the GIL)"
        if not explains("in_operators_ns"):
            return "python", f"Python held the GIL, in or shortly before {_called(frames, callee) or 'this line'}"
    if activity:
        kind, text = _BY_ACTIVITY[activity]
        is_named = activity not in (Activity.COMPILING, Activity.IMPORTING) and (name := _called(frames, callee))
        return kind, f"{text} in {name}" if is_named else text
    if not stall["has_ended"]:  # the ring was saved early in it
        extra = min(extra, max(stall["in_operators_ns"] or 0, stall["in_collectives_ns"] or 0, 1e10))
    if explains("in_collectives_ns") and not explains("in_operators_ns") and not _is_called_by_autograd(frames):
        return "communication", "waiting for other ranks"
    return _in_torch_or_python(stall, frames, callee, extra)


def _kept_the_sampler_out(stall: Row) -> bool:
    """Then its one sample shows where Python next let go of the GIL, and says little of what came before."""
    silence, least = stall["unsampled_ns"] or 0, _LONG_SILENCE_NS
    if stall["flight_recorder"]:
        least = min(least, _STEPS_OF_SILENCE * stall["usual_ns"] + _LEAST_SILENCE_NS)
    return bool(stall["watched"] and silence > max(least, _NEARLY_ALL * (stall["duration_ns"] - stall["usual_ns"])))


def _is_off_cpu(stall: Row, extra: int) -> bool:
    # On a GPU, the stepping thread always sleeps through backward.
    is_known = stall["on_cpu_ns"] is not None and not (stall["on_gpu"] and stall["phase"] == "backward")
    return is_known and bool(stall["on_cpu_ns"] < _MOSTLY_OFF_THE_CPU * extra)


def _in_torch_or_python(stall: Row, frames: Sequence[StackFrame], callee: str | None, extra: int) -> tuple[str, str]:
    in_operators = (stall["in_operators_ns"] or 0) >= _MOST * extra
    in_one = in_operators and stall["operator_ns"] - (stall["operator_usual_ns"] or 0) >= _MOST * extra
    if in_one and stall["on_gpu"] and _WAITS_FOR_THE_GPU.match(stall["operator"]):
        return "gpu", f"waiting for the GPU in {stall['operator']}"
    if _is_off_cpu(stall, extra):
        if stall["has_peers"] and stall["phase"] == "backward" and not (in_operators or _is_called_by_autograd(frames)):
            return "communication", "waiting for other ranks"
        inside = stall["operator"] if in_one else _called(frames, callee)
        where = f" in {inside}" * bool(inside)
        return "blocked", f"off the CPU{where} (blocked, stopped, or kept from a core or the GIL)"
    if in_one and _RUNS_PYTHON.match(stall["operator"]) and frames and frames[-1].is_users:
        return "python", f"Python code inside {stall['operator']}"
    if in_one:
        return "operator", _slow_operator(stall)
    if in_operators:
        return "operator", f"{ms(stall['in_operators_ns'])} more in many operators, most of all {stall['operator']}"
    if not frames:
        return "unknown", f"extra time in the phase {stall['phase']}" if stall["phase"] else "unknown"
    name = _called(frames, callee)
    if stall["in_operators_ns"] is None and may_be_torch(frames, callee):
        return "operator", "torch's operators" + f" in {name}" * bool(name)
    return "python", "Python code" + f" in {name}" * bool(name)


def _slow_operator(stall: Row) -> str:
    calls, usual_calls, usual_ns = stall["operator_calls"], stall["operator_usual_calls"], stall["operator_usual_ns"]
    text: str = f"the operator {stall['operator']} took {ms(stall['operator_ns'])}"
    text += f" in {calls:,} calls" if calls > 1 else ""
    if usual_calls is None:
        return text
    if not usual_calls:
        return f"{text}, and other steps do not call it"
    return f"{text}, usually {ms(usual_ns)}" + (f" in {usual_calls:,}" if usual_calls != calls else "")


def _called(frames: Sequence[StackFrame], callee: str | None) -> str | None:
    """What the user's line called."""
    if called := library_call(frames):
        library = (called.file or "").removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        is_method = "." in called.function  # whose class says enough
        return None if library == "module" else called.function if is_method else f"{library}.{called.function}"
    return None if callee == "operator" else callee


def _waits_for_ranks(frames: Sequence[StackFrame], callee: str | None) -> bool:
    return bool(frames) and (waits_for_ranks(frames[-1].file, frames[-1].function) or (callee or "").endswith(".wait"))


def _is_called_by_autograd(frames: Sequence[StackFrame]) -> bool:
    return any(frame.function == "_engine_run_backward" for frame in frames[:-1])
