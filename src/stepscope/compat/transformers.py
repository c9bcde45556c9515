"""A callback for Hugging Face's `Trainer`, for jobs that `stepscope run` does not start."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from stepscope.capture.after_import import after_import
from stepscope.capture.patches import Patches, drop_own_frame
from stepscope.compat.callback_recording import CallbackRecording, Output, stop_unfinished
from stepscope.errors import StepscopeError

_TRAINER = "transformers.trainer"


class StepscopeCallback(TrainerCallback):  # type: ignore[misc]
    """Records `train()` into the run folder `output`, by default `stepscope` in the trainer's `output_dir`.

    `collectors` and `schedule` are those of `stepscope.profile`, counted in optimizer steps from the start of the call.
    """

    def __init__(self, output: Output = None, *, collectors: Any = None, schedule: Any = None) -> None:
        self._recording = CallbackRecording(output, collectors, schedule)

    @property
    def folder(self) -> Path | None:
        """Of the latest recording."""
        return self._recording.folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.start(args.output_dir)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recording.stop()


def _stopping_on_failure(train: Callable[..., Any]) -> Callable[..., Any]:
    """A trainer tells its callbacks of no error."""

    @functools.wraps(train)
    def stopping(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            with contextlib.suppress(StepscopeError):  # it is another thread's
                stop_unfinished()
            raise

    return stopping


after_import(_TRAINER, lambda: Patches().wrap(sys.modules[_TRAINER].Trainer, "train", _stopping_on_failure))
