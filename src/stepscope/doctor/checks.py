"""Compares the recording of the doctor's job with what that job says of itself."""

from collections.abc import Callable
from typing import NamedTuple

from stepscope.analyses.table import Data
from stepscope.api.loading import Profile
from stepscope.contract.units import duration, size
from stepscope.contract.warnings import (
    CUPTI_ATTACHED,
    KERNELS_LOST,
    LINES_NOT_TRACED,
    PROFILER_YIELDED,
    WINDOW_WITHHELD,
)
from stepscope.launch.job import describe

REPORT_IT = "Report it as a fault of stepscope, with this output."
_WITHOUT_WINDOWS = "Record with --window-steps 0, which leaves out operators and memory."
_STEP_TOLERANCE = 0.25
_WINDOW_STEPS = 3


class RecordedJob(NamedTuple):
    profile: Profile
    known: Data  # what the job printed
    on_gpu: bool

    def warning(self, *codes: str) -> str | None:
        rows = self.profile.sql("SELECT code, message FROM warnings").rows
        return next((str(row["message"]) for row in rows if row["code"].endswith(codes)), None)

    @property
    def why_no_window(self) -> str:
        return self.warning(WINDOW_WITHHELD, PROFILER_YIELDED, "_failed", "_unsupported") or REPORT_IT


class CheckOutcome(NamedTuple):
    detail: str
    remedy: str | None = None  # only of a failure


def steps(evidence: RecordedJob) -> CheckOutcome:
    rows, known = evidence.profile.steps().rows, evidence.known
    step_ns, clocks = evidence.profile.summary()["step_ns"] or 0, {row["clock"] for row in rows if row["steady"]}
    kinds, wanted_clock = [row["kind"] for row in rows], "device" if evidence.on_gpu else "host"
    found = f"{kinds.count('train')} of {known['steps']} steps"
    detail = f"{found}, of {duration(step_ns)} where the job measured {duration(known['step_ns'])}"
    if kinds.count("train") != known["steps"] or clocks != {wanted_clock}:
        return CheckOutcome(f"{found}, by the {' and '.join(clocks) or 'missing'} clock", evidence.why_no_window)
    if abs(step_ns / known["step_ns"] - 1) > _STEP_TOLERANCE:
        return CheckOutcome(detail, f"Try again while the machine is idle. If that fails too: {REPORT_IT}")
    return CheckOutcome(detail)


def kernels(evidence: RecordedJob) -> CheckOutcome:
    """On a CPU, operators."""
    source = "device_events WHERE name LIKE '%sin_kernel%'" if evidence.on_gpu else "events WHERE name = 'aten::sin'"
    places = [(row["path"], row["line"]) for row in evidence.profile.sql(f"SELECT path, line FROM {source}").rows]
    placed = places.count(("1", evidence.known["line"]))
    detail = f"{len(places)} of {_WINDOW_STEPS} found, {placed} with the right module and line"
    if len(places) == placed == _WINDOW_STEPS:
        return CheckOutcome(detail)
    if lost := evidence.warning(KERNELS_LOST):
        cause = "".join(f"{each}. " for each in lost.split(". ") if each.startswith("CUPTI"))
        remedy = (
            "Stop other tools that trace the GPU, and check that the driver supports torch's CUDA. Where CUPTI lacks "
            "privileges, load the driver with NVreg_RestrictProfilingToAdminUsers=0."
        )
        return CheckOutcome(detail, cause + remedy)
    return CheckOutcome(detail, evidence.warning(LINES_NOT_TRACED) or evidence.why_no_window)


def memory(evidence: RecordedJob) -> CheckOutcome:
    found, wanted = evidence.profile.summary()["memory"], evidence.known["parameter_bytes"]
    if not found or (found["device"] is not None) != evidence.on_gpu:
        return CheckOutcome("no allocations were recorded on this device", evidence.why_no_window)
    parameters = found["categories"].get("parameters", 0)
    detail = f"{size(parameters)} of parameters, where the model has {size(wanted)}"
    return CheckOutcome(detail, None if parameters == wanted else evidence.why_no_window)


def fork(evidence: RecordedJob) -> CheckOutcome:
    if (status := evidence.known["child_status"]) == evidence.known["expected_status"]:
        return CheckOutcome("a forked child ran to its end")
    return CheckOutcome(f"a forked child failed: {describe(status)}", f"Start processes by `spawn`. {REPORT_IT}")


def speed(evidence: RecordedJob) -> CheckOutcome:
    before, after = map(duration, evidence.known["call_ns"])
    detail = f"a tiny operator took {before} before the window and {after} after it"
    if not evidence.known["is_slower"]:
        return CheckOutcome(detail)
    return CheckOutcome(detail, f"{evidence.warning(CUPTI_ATTACHED) or REPORT_IT} {_WITHOUT_WINDOWS}")


def reopening(evidence: RecordedJob) -> CheckOutcome:
    """On a GPU, CUPTI has been detached before that window."""
    source = "device_events WHERE name LIKE '%tanh_kernel%'" if evidence.on_gpu else "events WHERE name = 'aten::tanh'"
    if len(evidence.profile.sql(f"SELECT name FROM {source}").rows) == 1:
        return CheckOutcome("a later window recorded its work too")
    remedy = "If the first window works, set TEARDOWN_CUPTI=0 and pass --kernels to jobs that need a second."
    return CheckOutcome("a later window missed its work", remedy if evidence.on_gpu else evidence.why_no_window)


CHECKS: dict[str, Callable[[RecordedJob], CheckOutcome]] = {
    "steps": steps,
    "kernels": kernels,
    "memory": memory,
    "fork": fork,
    "speed": speed,
    "reopening": reopening,
}
