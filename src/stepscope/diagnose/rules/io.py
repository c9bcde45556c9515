"""Checkpoints, logging, files and sleeps."""

import re
from collections.abc import Iterator

from stepscope.analyses.common.stacks import below_user_code
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_cause, cut, total
from stepscope.diagnose.remedies import CHECKPOINT_FIXES, framework_of
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_callee

_CHECKPOINTS = re.compile(r"torch/serialization|distributed/checkpoint|safetensors")
_SAVE_LESS = "Save less often or less, or write in the background, as torch.distributed.checkpoint.async_save does."
_LOGGERS = ("logging", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX")


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    for pieces in by_cause(ledger.sampled(Activity.IO, Activity.SLEEP), ledger.all_sampled):
        evidence = [f"It takes {ledger.cost(pieces)}."]
        if called := main_callee(pieces):
            evidence.append(f"Most of it is in {called}.")
        main = max(pieces, key=lambda each: each.ns)
        inner = below_user_code(main.frames)
        share = 0.92
        if total(each for each in pieces if each.activity is Activity.SLEEP) > total(pieces) / 2:
            title, share = "The step sleeps or waits", 0.98
            fix = "Remove the sleep, or let another thread do the waiting."
        elif any(_CHECKPOINTS.search(frame.file or "") for frame in inner):
            title = "Saving or loading checkpoints"
            fix = CHECKPOINT_FIXES.get(framework_of(pieces), _SAVE_LESS)
        elif main.callee == "print" or any(frame.library in _LOGGERS for frame in inner):
            title, fix = "Logging", "Log every hundredth step or so, and only summaries."
        else:
            title = "Reading, writing or serialising files"
            fix = "Do it less often, keep files open and buffered, or hand it to another thread."
        yield Candidate(
            "io", title, fix, evidence, cut(pieces, share), (0.65, 1.15), is_one_off=ledger.came_once(pieces)
        )
