"""Graph breaks add compiled regions, each with its guards and wrappers, and leave code uncompiled."""

from collections.abc import Iterator

from stepscope.analyses.compile.breaks import graph_breaks
from stepscope.contract.units import counted
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import at, break_effects, each_step, time_each_step

_FUSIBLE = ("pointwise", "reduction", "copy", "normalisation")
_FUSING = 1 - 1 / assumptions.OPERATORS_PER_FUSED_PASS
_OTHERS_NAMED = 3


@rule(
    "graph_break",
    finds="[Graph breaks](compile.md#graph-breaks) that the recorded steps cross",
    leaves=f"None of the regions that they add, and {1 - _FUSING:.0%} of the elementwise work that they leave eager",
    seen_in=("compile",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not budget.rows("FROM crossings WHERE process = $1 LIMIT 1"):
        return
    listed = graph_breaks(budget.database, budget.scope, budget.process["process"])
    if not (crossed := [each for each in listed if each["crossings"] and each["kind"] != "optimizer"]):
        return
    main, *others = crossed
    crossings, cost_ns = sum(each["crossings"] or 0 for each in crossed), sum(each["cost_ns"] or 0 for each in crossed)
    often = each_step(budget, counted(round(crossings, 1), "time"))
    evidence = [main["reason"], *break_effects(main)]
    evidence.append(
        f"The program passes a break {often}, and entering the extra compiled regions takes "
        f"{time_each_step(budget, cost_ns)}."
    )
    if others:
        named = ", ".join(at((each["file"], each["line"])) for each in others[:_OTHERS_NAMED])
        evidence.append(f"It also breaks at {named}. `stepscope compile` lists all {len(crossed)}.")
    eager = [each for each in budget.operations("host") if each.is_left_eager and each.family in _FUSIBLE]
    yield Candidate(
        title="Graph breaks split the compiled code",
        remedy=Advice(main["fix"]),
        evidence=evidence,
        cuts=cut(eager, _FUSING),
        extra_ns=cost_ns,
        spread=assumptions.MENDED_GRAPH_BREAKS,
        place=(main["caller_file"], main["caller_line"]) if main["caller_file"] else (main["file"], main["line"]),
    )
