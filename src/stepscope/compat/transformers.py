"""A callback for Hugging Face's `Trainer`, for jobs that `stepscope run` does not start."""

import contextlib
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from stepscope.capture.api.session import warn
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import Patches
from stepscope.compat.callback_recording import CallbackRecording, Output, stop_unfinished
from stepscope.contract.errors import StepscopeError


class StepscopeCallback(TrainerCallback):  # type: ignore[misc]
    """Records `train()` into the run folder `output`, by default `stepscope` in the trainer's `output_dir`.

    `collectors` and `schedule` are those of `stepscope.profile`, counted in optimizer steps from the start of the call.
    """

    def __init__(self, output: Output = None, *, collectors: Any = None, schedule: Any = None) -> None:
        self._recording = CallbackRecording(output, collectors, schedule)

    @property
    def folder(self) -> Path | None:
        """The run folder of the latest recording."""
        return self._recording.folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.start(args.output_dir)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.stop()


def _stop_on_failure(result: object, error: BaseException | None) -> None:
    if error:
        with contextlib.suppress(StepscopeError):  # The recording belongs to another thread.
            stop_unfinished()


# Hugging Face tells a callback of no error, so `Trainer.train` is wrapped. The wrapper cannot wait for a recording,
# because that starts inside the call which it has to wrap.
Patches(lambda error: warn(f"A failed training's recording was not stopped ({error}).")).apply(
    PatchScope.TRAINER, {"training_runs": lambda *_: _stop_on_failure}
)
