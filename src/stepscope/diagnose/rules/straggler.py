"""The other ranks wait for one that has more to do."""

from collections.abc import Iterator

from stepscope.analyses.ranks.comparison import rank_ranges
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import at, ms

_IN_THE_MODEL = (
    "Give all ranks equal work, for example batches with equal numbers of tokens. If the work is equal, this rank's "
    "device or host is slower: check its clocks and what else runs there, or move the rank."
)
_FIXES = {
    "input": "Give this rank the same data sizes, storage and loader workers as the others, or load further ahead.",
    "forward": _IN_THE_MODEL,
    "backward": _IN_THE_MODEL,
    "optimizer": "Spread the optimizer's state evenly over the ranks, and do nothing there on one rank alone.",
    "other": "Move this work to a background thread or process, share it among the ranks, or do it less often.",
    None: "It is already behind when its step begins. Record more steps, with `stepscope run`, to see why.",
}


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    if not (ledger.ranks and (late := ledger.ranks["late"])):
        return
    straggler, steps = ledger.ranks["straggler"], ledger.ranks["compared_steps"]
    evidence = [
        f"Rank {straggler} arrives {ms(late['late_ns'])} a step later than a typical rank, and is late in "
        f"{late['late_steps']:,} of {steps:,} step{'s' * (steps > 1)}."
    ]
    place = (late["file"], late["line"])
    if late["phase"]:
        side = " on the device" if late["on_device"] else ""
        evidence.append(
            f"Its {late['phase']} phase takes {ms(late['phase_ns'])} more{side} than rank {late['peer']}'s."
        )
    if late["file"]:
        evidence.append(f"{at(place)} takes {ms(late['line_ns'])} more{' in its workers' * late['in_workers']}.")
    if late["phase"] and ledger.process["rank"] == straggler:  # other findings then price what every rank would gain
        ledger.set_aside(late["phase"], place, min(late["phase_ns"], late["late_ns"]))
        ledger.late_on_host[late["phase"]] = min(late["phase_ns"], late["late_ns"]) * (not late["on_device"])
    who = f"ranks {rank_ranges(late['ranks'])}" if len(late["ranks"]) > 1 else f"rank {straggler}"
    spread = (0.8, 1.1) if late["basis"] == "steps" else (0.5 if late["phase"] else 0, 1.2)
    title = f"The other ranks wait for {who}"
    cause = max(late["late_ns"], late["saving_ns"], 1)  # ranks that take turns are later together than any alone
    yield Candidate(
        "straggler",
        title,
        _FIXES[late["phase"]],
        evidence,
        {},
        spread,
        of="host" if late["phase"] and not late["on_device"] else "both",
        place=place,
        extra_ns=cause,
        extra_share=late["saving_ns"] / cause,
    )
