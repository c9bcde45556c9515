"""torch.compile compiles again and again, or breaks its graph."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.common.stacks import Line
from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity, evident_activity, place_of
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest_line, rule
from stepscope.diagnose.remedies import Advice, Compile
from stepscope.diagnose.wording import a_step, at, sampled_cost, time_each_step

_SETTLED = 0.5  # After this share of the steps without a compilation, compiling has stopped.
_FAILED_GUARD = "The last guard to fail was"
_BREAK_REASON = "Here:"


@rule(
    "recompile",
    finds="A function compiled four times or more, warm-up included; graph breaks",
    leaves="Nothing. A break costs the entry into one more compiled region in each pass",
    seen_in=("stacks", "steps"),
    quotes=(_FAILED_GUARD, _BREAK_REASON),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    yield from _recompilations(budget)
    yield from _graph_breaks(budget)


def _recompilations(budget: StepBudget) -> Iterator[Candidate]:
    repeats = budget.rows(
        f"""
        SELECT compilations.*, {ORDINARY} AS steady FROM compilations
        LEFT JOIN steps ON steps.process = compilations.process
             AND compilations.start_ns BETWEEN steps.start_ns AND steps.end_ns
        WHERE compilations.process = $1 AND earlier > 0 AND (file, line) IN (
            SELECT (file, line) FROM compilations WHERE process = $1 AND earlier >= {assumptions.NORMAL_COMPILATIONS}
        ) ORDER BY compilations.start_ns
        """
    )
    pieces = budget.sampled(Activity.COMPILING)
    if not repeats and (budget.process["watched"] or not pieces):
        return
    # Steps that compile early in a run pass for warm-up, and are in no mean.
    warmup_ns = sum(each["duration_ns"] for each in repeats if each["steady"] is False)
    evidence, place, is_one_off = [f"Compiling takes {sampled_cost(budget, pieces)}."], None, budget.came_once(pieces)
    if repeats:
        last = repeats[-1]
        defined_at, steps_since = (last["file"], last["line"]), _steps_since(budget, last["start_ns"])
        is_one_off = steps_since >= _SETTLED * budget.times.steps or not pieces
        compiled = f"{last['function']} at {at(defined_at)} was compiled {last['earlier'] + 1} times"
        if is_one_off:
            evidence = [f"{compiled}, and not again in the last {counted(steps_since, 'step')}."]
        else:
            evidence = [f"{compiled}, which takes {time_each_step(budget, total(pieces))} on average."]
            if warmup_ns:
                evidence.append(f"It took {duration(warmup_ns)} more in warm-up.")
        if last["reason"]:
            evidence.append(f"{_FAILED_GUARD} {last['reason']}.")
        if not pieces:
            place = _calling_line(budget) or defined_at
    habit = "compiled the same code again and again" if is_one_off else "keeps recompiling"
    yield Candidate(
        title=f"torch.compile {habit}",
        remedy=Compile(dynamic=True),
        evidence=evidence,
        cuts=cut(pieces, assumptions.STABLE_SHAPES.share),
        spread=assumptions.STABLE_SHAPES.spread,
        place=place,
        warmup_ns=warmup_ns,
        is_one_off=is_one_off,
    )


def _steps_since(budget: StepBudget, start_ns: int) -> int:
    query = "SELECT count(*) FROM steps WHERE process = ? AND start_ns > ? AND kind = ?"
    return int(budget.database.value(query, [budget.process["process"], start_ns, budget.scope.kind]))


def _calling_line(budget: StepBudget) -> Line | None:
    """Find the line that was compiling in any step but the first, warm-up included."""
    rows = budget.rows("SELECT stack, sum(weight_ns) AS ns FROM samples WHERE process = $1 AND step > 0 GROUP BY stack")
    stacks = ((budget.stacks[row["stack"]], row["ns"]) for row in rows)
    return heaviest_line(
        (place_of(frames), ns) for frames, ns in stacks if evident_activity(frames, None) is Activity.COMPILING
    )


def _graph_breaks(budget: StepBudget) -> Iterator[Candidate]:
    recorded = budget.recorded
    is_region = recorded.named(recorded.events, lambda name: name.startswith("Torch-Compiled Region"))
    regions = budget.per_step(int(is_region.sum()))
    breaks = budget.rows(
        "SELECT file, line, min(reason) AS reason FROM graph_breaks WHERE process = $1 "
        "GROUP BY ALL ORDER BY count(*) DESC, file, line"
    )
    if not breaks or regions <= 1:
        return
    # Entering a region is paid for on the lines that call compiled code, in forward and again in backward.
    operations, first = budget.operations(), breaks[0]
    lines = {each.place for each in operations if each.is_compiled}
    affected = [each for each in operations if each.place in lines]
    passes = {"backward" if each.node else "forward" for each in affected} | {"forward"}
    lost_ns = len(passes) * recorded.host_costs.compiled_region_ns * (regions - 1)
    most, spread = assumptions.MENDED_GRAPH_BREAKS
    yield Candidate(
        title="Graph breaks split the compiled code",
        remedy=Advice(
            "Move this out of the compiled function, or write it with tensors; TORCH_LOGS=graph_breaks lists them all."
        ),
        evidence=[
            f"{a_step(budget)} enters {counted(regions, 'compiled region')}.",
            f"{_BREAK_REASON} {first['reason']}.",
        ],
        cuts=cut(affected, min(lost_ns / max(total(affected), 1), most)),
        spread=spread,
        place=(first["file"], first["line"]),
    )
