"""Compares the recording of the doctor's job with what that job says of itself."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from stepscope.api.reading import Profile
from stepscope.contract import warnings
from stepscope.contract.units import duration, size
from stepscope.launch.job import describe

if TYPE_CHECKING:
    from stepscope.doctor.job import KnownAnswers

REPORT_IT = "Report it as a fault of stepscope, with this output."
_WITHOUT_WINDOWS = "Record with --window-steps 0, which leaves out operators and memory."
_STEP_TOLERANCE = 0.25
_WINDOW_STEPS = 3


class RecordedJob(NamedTuple):
    profile: Profile
    known: KnownAnswers
    on_gpu: bool

    def warning(self, *codes: warnings.Code) -> str | None:
        """Return the message of the first warning that has one of these codes, or is of such a family."""
        for row in self.profile.sql("SELECT code, message FROM warnings").rows:
            if any(fnmatchcase(row["code"], code) for code in codes):
                return str(row["message"])
        return None

    @property
    def why_no_window(self) -> str:
        causes = warnings.WINDOW_WITHHELD, warnings.PROFILER_YIELDED, warnings.PART_FAILED, warnings.PART_UNSUPPORTED
        return self.warning(*causes) or REPORT_IT


class CheckOutcome(NamedTuple):
    detail: str
    remedy: str | None = None  # A check has failed if it gives one.


def _check_steps(job: RecordedJob) -> CheckOutcome:
    rows, known = job.profile.steps().rows, job.known
    step_ns, clocks = job.profile.summary()["step_ns"] or 0, {row["clock"] for row in rows if row["steady"]}
    kinds, wanted_clock = [row["kind"] for row in rows], "device" if job.on_gpu else "host"
    found = f"{kinds.count('train')} of {known['steps']} steps"
    detail = f"{found}, of {duration(step_ns)} where the job measured {duration(known['step_ns'])}"
    if kinds.count("train") != known["steps"] or clocks != {wanted_clock}:
        return CheckOutcome(f"{found}, by the {' and '.join(clocks) or 'missing'} clock", job.why_no_window)
    if abs(step_ns / known["step_ns"] - 1) > _STEP_TOLERANCE:
        return CheckOutcome(detail, f"Try again while the machine is idle. If that fails too: {REPORT_IT}")
    return CheckOutcome(detail)


def _check_kernels(job: RecordedJob) -> CheckOutcome:
    """Look for the job's `sin` in each recorded step: its kernel on a GPU, and its operator on a CPU."""
    source = "device_events WHERE name LIKE '%sin_kernel%'" if job.on_gpu else "events WHERE name = 'aten::sin'"
    places = [(row["path"], row["line"]) for row in job.profile.sql(f"SELECT path, line FROM {source}").rows]
    placed = places.count(("1", job.known["line"]))
    detail = f"{len(places)} of {_WINDOW_STEPS} found, {placed} with the right module and line"
    if len(places) == placed == _WINDOW_STEPS:
        return CheckOutcome(detail)
    if lost := job.warning(warnings.KERNELS_LOST):
        cause = "".join(f"{each}. " for each in lost.split(". ") if each.startswith("CUPTI"))
        remedy = (
            "Stop other tools that trace the GPU, and check that the driver supports torch's CUDA. Where CUPTI lacks "
            "privileges, load the driver with NVreg_RestrictProfilingToAdminUsers=0."
        )
        return CheckOutcome(detail, cause + remedy)
    return CheckOutcome(detail, job.warning(warnings.LINES_NOT_TRACED) or job.why_no_window)


def _check_memory(job: RecordedJob) -> CheckOutcome:
    found, wanted = job.profile.summary()["memory"], job.known["parameter_bytes"]
    if not found or (found["device"] is not None) != job.on_gpu:
        return CheckOutcome("no allocations were recorded on this device", job.why_no_window)
    parameters = found["categories"].get("parameters", 0)
    detail = f"{size(parameters)} of parameters, where the model has {size(wanted)}"
    return CheckOutcome(detail, None if parameters == wanted else job.why_no_window)


def _check_fork(job: RecordedJob) -> CheckOutcome:
    if (status := job.known["child_status"]) == job.known["expected_status"]:
        return CheckOutcome("a forked child ran to its end")
    return CheckOutcome(f"a forked child failed: {describe(status)}", f"Start processes by `spawn`. {REPORT_IT}")


def _check_speed(job: RecordedJob) -> CheckOutcome:
    before, after = map(duration, job.known["call_ns"])
    detail = f"a tiny operator took {before} before the window and {after} after it"
    if not job.known["is_slower"]:
        return CheckOutcome(detail)
    return CheckOutcome(detail, f"{job.warning(warnings.CUPTI_ATTACHED) or REPORT_IT} {_WITHOUT_WINDOWS}")


def _check_reopening(job: RecordedJob) -> CheckOutcome:
    """Look for the work of the job's last window, before which CUPTI has been detached on a GPU."""
    source = "device_events WHERE name LIKE '%tanh_kernel%'" if job.on_gpu else "events WHERE name = 'aten::tanh'"
    if len(job.profile.sql(f"SELECT name FROM {source}").rows) == 1:
        return CheckOutcome("a later window recorded its work too")
    remedy = "If the first window works, set TEARDOWN_CUPTI=0 and pass --kernels to jobs that need a second."
    return CheckOutcome("a later window missed its work", remedy if job.on_gpu else job.why_no_window)


CHECKS: dict[str, Callable[[RecordedJob], CheckOutcome]] = {
    "steps": _check_steps,
    "kernels": _check_kernels,
    "memory": _check_memory,
    "fork": _check_fork,
    "speed": _check_speed,
    "reopening": _check_reopening,
}
