"""Checkpoints, logging, files and sleeps."""

import re
from collections.abc import Iterator

from stepscope.analyses.common.stacks import below_user_code
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import LOGGING_LIBRARIES, Activity
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_cause, cut, framework_of, is_most_of, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.slow_calls import Stack, slow_call
from stepscope.diagnose.wording import main_callee, sampled_cost

_CHECKPOINTS = re.compile(r"torch/serialization|distributed/checkpoint|safetensors")
_SAVE_LESS = {
    "Trainer": "Raise save_steps in TrainingArguments, or set save_only_model=True if you will not resume.",
    "Lightning": "Raise ModelCheckpoint's every_n_train_steps or every_n_epochs, or use the plugin AsyncCheckpointIO.",
    None: "Save less often or less, or write in the background, as torch.distributed.checkpoint.async_save does.",
}


@rule(
    "io",
    finds="Checkpoints, logging, files, sleeps",
    leaves=f"{assumptions.LESS_IO.left:.0%}, or {assumptions.NO_SLEEP.left:.0%} of a sleep",
    seen_in=("stacks", "steps"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    for pieces in by_cause(budget.sampled(Activity.IO, Activity.SLEEP), budget.all_sampled):
        main = max(pieces, key=lambda each: each.ns)
        inner, gain = below_user_code(main.frames), assumptions.LESS_IO
        if is_most_of(total(each for each in pieces if each.activity is Activity.SLEEP), total(pieces)):
            title, advice = "The step sleeps or waits", "Remove the sleep, or let another thread do the waiting."
            gain = assumptions.NO_SLEEP
        elif any(_CHECKPOINTS.search(frame.file or "") for frame in inner):
            title, advice = "Saving or loading checkpoints", _SAVE_LESS[framework_of(pieces)]
        elif main.callee == "print" or any(frame.library in LOGGING_LIBRARIES for frame in inner):
            title, advice = "Logging", "Log every hundredth step or so, and only summaries."
        elif (call := slow_call(Stack(each.frames, each.callee, each.ns) for each in pieces)) and call.advice:
            title, advice = f"The step spends its time in {call.name}", call.advice
        else:
            title = "Reading, writing or serialising files"
            advice = "Do it less often, keep files open and buffered, or hand it to another thread."
        yield Candidate(
            title=title,
            remedy=Advice(advice),
            evidence=[f"It takes {sampled_cost(budget, pieces)}.", *main_callee(pieces)],
            cuts=cut(pieces, gain.share),
            spread=gain.spread,
            is_one_off=budget.came_once(pieces),
        )
