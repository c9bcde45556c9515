"""A profiler for Lightning's `Trainer`, for jobs that `stepscope run` does not start."""

from pathlib import Path
from typing import Any

try:
    from lightning.pytorch.profilers import Profiler
except ImportError:
    from pytorch_lightning.profilers import Profiler

from stepscope.compat.callback_recording import CallbackRecording, Output

_BATCH_OF_STAGE = {"validate": ".validation_step", "test": ".test_step", "predict": ".predict_step"}


class StepscopeProfiler(Profiler):  # type: ignore[misc]
    """Records each `fit`, `validate`, `test` or `predict` into a run folder: `output`, or `stepscope` in `log_dir`.

    `collectors` and `schedule` are those of `stepscope.profile`, counted in optimizer steps, or else in batches.
    """

    def __init__(self, output: Output = None, *, collectors: Any = None, schedule: Any = None) -> None:
        super().__init__()
        self._recording = CallbackRecording(output, collectors, schedule)
        self._batch_action: str | None = None
        self._has_updated = False

    @property
    def folder(self) -> Path | None:
        """The run folder of the latest recording."""
        return self._recording.folder

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._batch_action, self._has_updated = _BATCH_OF_STAGE.get(stage), False
        self._recording.start(None if "://" in str(log_dir) else log_dir)

    def start(self, action_name: str) -> None:
        if action_name.endswith(".on_exception"):  # Lightning calls neither `describe` nor `teardown` after this.
            self._recording.stop()

    def stop(self, action_name: str) -> None:
        if action_name.endswith("optimizer_step"):
            self._has_updated = True
        elif action_name == "run_training_batch" and self._has_updated:
            self._has_updated = False
            self._recording.step()
        elif self._batch_action and action_name.endswith(self._batch_action):
            self._recording.step()

    def describe(self) -> None:
        """Stop at Lightning's last call of a stage. `teardown` will not do: the garbage collector calls it too."""
        self._recording.stop()
        super().describe()
