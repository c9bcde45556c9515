"""Sees to it that tracing a GPU leaves no mark on the job, and that windows hold all of their kernels.

CUPTI is detached by NVIDIA's and Kineto's own method. torch's source warns that this can deadlock against another
thread's calls of CUPTI, and that with some versions a later session records nothing. So `doctor` tries both detaching
and a later window.
"""

import threading
import time

from stepscope.capture.process.log import Log, now
from stepscope.capture.process.signals import shielded
from stepscope.capture.torch_internals import cuda, graph_captures, kineto, profiler
from stepscope.capture.torch_internals.kineto import cupti
from stepscope.contract.warnings import CUPTI_ATTACHED, DEVICE_BUSY

IDLE_SECONDS = 20
IDLE_SECONDS_BEFORE_A_WINDOW = 300  # a job can take minutes to start
_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 3, 5


def why_not_unasked() -> str | None:
    """Return the lasting harm that a window would do to the job, if any."""
    if cupti.is_inherited:
        return "The process was forked from one that had traced a GPU, and CUPTI does not survive that."
    if cuda.could_be_used_later():
        return (
            "The program had not touched its GPU, and the profiler would have woken the driver, after which forks and "
            "CUDA_VISIBLE_DEVICES stop working. For a job on the CPU, set CUDA_VISIBLE_DEVICES to nothing. "
            "--kernels opens it all the same."
        )
    if cuda.driver_is_awake() and not cupti.is_attached and (obstacle := kineto.obstacle_to_detaching()):
        return (
            f"It would have left the job's launches slower, since CUPTI could not be detached: {obstacle}. "
            "--kernels opens it all the same."
        )
    return None


def allows_opening(is_importing: bool) -> bool:
    """Say whether the window that opens before any step is safe now."""
    if not cuda.driver_is_awake():  # a program that has only just begun may yet choose its GPUs
        return not cuda.may_have_a_sleeping_device() or (cuda.is_hidden() and not is_importing)
    return not kineto.graphs_prevent_detaching()  # nobody knows yet whether it will capture any


def wait_for_kernels(log: Log) -> None:
    """Wait for the device before a window closes, since kernels that have not ended by then are lost."""
    if not cuda.comes_to_rest():
        log.notice(DEVICE_BUSY, "The GPU was still busy when a window closed, so its last kernels are missing.")


def idle_seconds() -> float:
    """Return how long CUPTI has been attached with no window opening or closing."""
    return time.monotonic() - cupti.last_used if cupti.is_attached else 0


def note_programs_profiler(log: Log, traces_gpu: bool) -> None:
    """Note that the program starts a profiler of its own.

    One that traces the GPU would have attached CUPTI in a bare run too, so detaching is no longer our business. Any
    other attaches it only because our window has let Kineto see the GPU.
    """
    if not traces_gpu:
        cupti.is_attached, cupti.last_used = cupti.has_been_attached and not cupti.is_inherited, time.monotonic()
    elif cupti.is_attached:
        _release(log)


def may_detach(is_last_chance: bool = False) -> bool:
    is_time = is_last_chance or time.monotonic() >= cupti.next_attempt
    return cupti.is_attached and is_time and not (cupti.sessions or _is_exiting())


@shielded
def detach(log: Log, is_last_chance: bool = False) -> bool:
    """Detach CUPTI if this is the moment for it, and say whether the caller was kept waiting.

    Call it on the thread that runs the job, which then makes no call of CUDA while CUPTI goes.
    """
    if not may_detach(is_last_chance):
        return False
    with graph_captures.held_off(), log.guarding("detaching of CUPTI"):
        cupti.next_attempt = time.monotonic() + _SECONDS_BETWEEN_ATTEMPTS
        if profiler.is_on():  # the program's own profiler is running
            return True
        # CUPTI may wait for the device as it goes, and nothing could end that wait.
        if not (obstacle := kineto.obstacle_to_detaching()) and not _is_quiet():
            cupti.failed_attempts += 1
            if cupti.failed_attempts < _ATTEMPTS and not is_last_chance:
                return True
            obstacle = "the GPU never came to rest"
        try:
            if not (obstacle or kineto.detach_cupti()):
                obstacle = "torch did not finish in time"
        finally:
            _release(log)
        if obstacle:
            log.notice(
                CUPTI_ATTACHED,
                "Launches stay slower after the profiled steps, because NVIDIA's tracing library, CUPTI, was not "
                f"detached: {obstacle}.",
            )
    return True


def _is_quiet() -> bool:
    return not cuda.is_any_capture_under_way() and cuda.comes_to_rest()


def _release(log: Log) -> None:
    """Log that the job runs from now on as it will to its end, whether or not CUPTI was detached."""
    cupti.is_attached, cupti.failed_attempts, cupti.next_attempt = False, 0, 0
    log.add(("cupti_releases", (now(),)))


def _is_exiting() -> bool:
    """Say whether exit handlers are running. Python marks its main thread as ended before it runs them there."""
    main = threading.main_thread()
    return main.ident == threading.get_ident() and not main.is_alive()
