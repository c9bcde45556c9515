"""`fit`: a Ray Train job, with the run folder of all its ranks on the driver."""

import contextlib
import copy
import functools
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepscope.capture.process.log import tell_user
from stepscope.contract import __version__, layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import DEFAULT_WINDOW
from stepscope.contract.run_folder import is_run_folder
from stepscope.launch import folder as folders
from stepscope.launch.job import describe
from stepscope.launch.ray.cluster import first_line, import_ray
from stepscope.launch.ray.inbox import Inbox


def fit(
    trainer: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    force: bool = False,
    window_start: int = DEFAULT_WINDOW.start,
    window_steps: int = DEFAULT_WINDOW.steps,
    window_events: int = DEFAULT_WINDOW.events,
    window_seconds: float = DEFAULT_WINDOW.seconds,
    memory_steps: int = DEFAULT_WINDOW.memory_steps,
    kernels: bool = False,
    inspect: bool = True,
) -> Any:
    """Return or raise what `trainer.fit()` does, and record every worker into one run folder on this machine.

    `output`, `force` and the rest mean what the options of `stepscope run` do.
    """
    ray = import_ray()
    _check_trainer(trainer)
    window = {
        "start": _at_least(0, "window_start", window_start),
        "steps": _at_least(0, "window_steps", window_steps),
        "events": _at_least(1, "window_events", window_events),
        "seconds": _at_least(0.001, "window_seconds", window_seconds),
        "memory_steps": _at_least(0, "memory_steps", memory_steps),
        "kernels": bool(kernels),
        "inspects": bool(inspect),
    }
    if trainer.scaling_config.num_workers == 0:
        tell_user("with num_workers=0 Ray has no workers to record; start this program with `stepscope run` instead")
        return trainer.fit()
    if not ray.is_initialized():
        raise StepscopeError("this process is not connected to Ray; call ray.init(...) before fit")

    run = _new_run(output, force, window)
    inbox, failure = None, None
    with _reporting_failure("recording"):
        inbox, recorded = Inbox(ray, run), copy.copy(trainer)
        recorded.train_loop_per_worker = _with_recording(trainer.train_loop_per_worker, inbox.queue, window)
        trainer = recorded
    try:
        return trainer.fit()
    except BaseException as error:
        failure = f"failed with {type(error).__name__}"
        raise
    finally:
        if inbox:
            _conclude(run, inbox, failure)


def _check_trainer(trainer: Any) -> None:
    if not (callable(getattr(trainer, "train_loop_per_worker", None)) and hasattr(trainer, "scaling_config")):
        raise TypeError(f"fit takes a trainer of Ray Train V2, such as a TorchTrainer, not a {type(trainer).__name__}")


def _at_least(least: float, name: str, value: float) -> float:
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise StepscopeError(f"{name} must be {least} or more, not {value!r}")
    return value


def _new_run(output: str | os.PathLike[str] | None, force: bool, window: dict[str, float]) -> Path:
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "ray")
    manifest = {"command": sys.orig_argv, "git_commit": folders.git_commit(script.parent), "window": window}
    requested = None if output is None else Path(output).expanduser()
    run = folders.create(requested, script.stem.strip("_"), force=force, manifest=manifest).resolve()
    for attempt in filter(is_run_folder, run.glob(f"{layout.ATTEMPT_PREFIX}*")):
        shutil.rmtree(attempt)
    tell_user(f"recording to {run}")
    return run


def _with_recording(train: Callable[..., Any], queue: Any, window: dict[str, float]) -> Callable[..., Any]:
    """Wrap the training function. A nested function is pickled as code, so it runs even without stepscope."""
    version = __version__

    def recorded(*arguments: Any) -> Any:
        recording, failure = None, None
        try:
            import stepscope

            if stepscope.__version__ != version:
                raise ImportError(f"it has stepscope {stepscope.__version__}, and the driver {version}")
            from stepscope.launch.ray.worker import WorkerRecording

            recording = WorkerRecording(queue, window)
        except Exception as error:
            print(f"stepscope: this worker is not recorded: {error}", file=sys.stderr)
        try:
            return train(*arguments)
        except BaseException as error:
            failure = error
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            try:
                if recording:
                    recording.finish(failure)
            except Exception as error:
                print(f"stepscope: this worker's recording is not complete: {error}", file=sys.stderr)

    # Ray passes the config by the signature, and logs the name. Nothing else is copied: `train` may be an object.
    functools.update_wrapper(recorded, train, ("__name__", "__qualname__"), ())
    return recorded


def _conclude(run: Path, inbox: Inbox, failure: str | None) -> None:
    """Close the run folders, print the summary and write the report."""
    with _reporting_failure("end of the recording"):
        inbox.close()
    with _reporting_failure("report"):
        for attempt in sorted(inbox.earlier_attempts):
            folders.close(attempt, 1, "restarted by Ray")
            tell_user(f"an earlier attempt is in {attempt}")
        folders.close(run, 1 if failure else 0, failure or describe(0))
        if not any((run / layout.PROCESSES).iterdir()):
            raise StepscopeError(f"no worker sent anything; each node needs stepscope {__version__} and torch")
        from stepscope.api.after_job import load_finished, print_summary

        print(f"Report: {print_summary(load_finished(run), may_measure=False)()}", file=sys.stderr)


@contextlib.contextmanager
def _reporting_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        tell_user(f"no {what}: {first_line(error)}")
