"""Turns a recorded process into a trial."""

from collections.abc import Callable
from typing import Any

from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import Patches
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.trial import seeds
from stepscope.capture.trial.survey import Surveyor
from stepscope.capture.trial.timing import TimedTrial
from stepscope.capture.watching.watch import Observer
from stepscope.contract.trials import TrialPlan


def start_trial(
    given: dict[str, Any], patches: Patches, run: str, start_ns: int, stop_recording: Callable[[], None]
) -> Observer:
    """Call this once torch has been imported."""
    plan = TrialPlan(**given)
    seeds.equalise(plan, patches)
    patches.apply(PatchScope.SETTINGS, {"training_arguments": lambda args, _: setattr(args[0], "push_to_hub", False)})
    observer = TimedTrial(plan, patches) if plan.socket else Surveyor(plan, patches, run, start_ns, stop_recording)
    for method in (observer.call_begins, observer.call_ended, observer.step_ended):
        hide_from_compiler(method, callees_too=True)
    return observer
