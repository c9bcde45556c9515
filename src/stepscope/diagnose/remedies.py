"""Where a framework runs the loop, the fix is one of its settings."""

from collections.abc import Iterable

from stepscope.diagnose.budget.pieces import SampledPiece

_BY_PATH = {"transformers/trainer.py": "Trainer", "/trainer/trainer.py": "Lightning"}
CHECKPOINT_FIXES = {
    "Trainer": "Raise save_steps in TrainingArguments, or set save_only_model=True.",
    "Lightning": "Give ModelCheckpoint a larger every_n_train_steps, or use the plugin AsyncCheckpointIO.",
}
WORKER_SETTINGS = {"Trainer": "dataloader_num_workers"}


def framework_of(pieces: Iterable[SampledPiece]) -> str:
    files = {frame.file or "" for each in pieces for frame in each.frames if not frame.is_users}
    return next((name for path, name in _BY_PATH.items() if any(file.endswith(path) for file in files)), "")
