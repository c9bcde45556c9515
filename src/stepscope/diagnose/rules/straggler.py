"""The other ranks wait for one that has more to do."""

from collections.abc import Iterator

from stepscope.analyses.ranks.comparison import rank_ranges
from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import at, time_each_step

_IN_THE_MODEL = (
    "Give all ranks equal work, for example batches with equal numbers of tokens. If the work is equal, this rank's "
    "device or host is slower: check its clocks and what else runs there, or move the rank."
)
_ADVICE_BY_PHASE = {
    "input": "Give this rank the same data sizes, storage and loader workers as the others, or load further ahead.",
    "forward": _IN_THE_MODEL,
    "backward": _IN_THE_MODEL,
    "optimizer": "Spread the optimizer's state evenly over the ranks, and do nothing there on one rank alone.",
    "other": "Move this work to a background thread or process, share it among the ranks, or do it less often.",
    None: "It is already behind when its step begins. Record more steps, with `stepscope run`, to see why.",
}


@rule(
    "straggler",
    finds="[A rank that the others wait for](ranks.md), with its phase and line",
    leaves="The step of the slowest other rank",
    seen_in=("ranks", "stacks"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not (budget.ranks and (late := budget.ranks["late"])):
        return
    straggler, phase, place = budget.ranks["straggler"], late["phase"], (late["file"], late["line"])
    evidence = [
        f"Rank {straggler} arrives {time_each_step(budget, late['late_ns'])} later than a typical rank, and is late in "
        f"{late['late_steps']:,} of {counted(budget.ranks['compared_steps'], 'step')}."
    ]
    if phase:
        where = " on the device" if late["on_device"] else ""
        evidence.append(
            f"Its phase `{phase}` takes {duration(late['phase_ns'] or 0)} more{where} than rank {late['peer']}'s."
        )
    if late["file"]:
        where = " in its workers" if late["in_workers"] else ""
        evidence.append(f"{at(place)} takes {duration(late['line_ns'] or 0)} more{where}.")
    if late["basis"] == "steps":
        spread = assumptions.STRAGGLER_TIMED_IN_STEPS
    else:
        spread = assumptions.STRAGGLER_WITH_A_PHASE if phase else assumptions.STRAGGLER_UNEXPLAINED
    who = f"ranks {rank_ranges(late['ranks'])}" if len(late["ranks"]) > 1 else f"rank {straggler}"
    cause_ns = max(late["late_ns"], late["saving_ns"], 1)  # Ranks that take turns are later together than any alone.
    yield Candidate(
        title=f"The other ranks wait for {who}",
        remedy=Advice(_ADVICE_BY_PHASE[phase]),
        evidence=evidence,
        spread=spread,
        side="host" if phase and not late["on_device"] else "both",
        place=place,
        extra_ns=cause_ns,
        extra_share=late["saving_ns"] / cause_ns,
    )
