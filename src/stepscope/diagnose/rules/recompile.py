"""torch.compile compiles again and again."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import COMPILATIONS
from stepscope.analyses.compile.overview import steps_once_compiled
from stepscope.analyses.compile.recompiles import Recompile, recompiles
from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import SampledPiece, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Advice, Compile, Remedy
from stepscope.diagnose.wording import at, recompile_details, sampled_cost, time_each_step

_SETTLED = 0.5  # After this share of the steps without a compilation, compiling has stopped.
_A_FEW_SIZES = 4
_FAILED_GUARD = "The last guard to fail was"


@rule(
    "recompile",
    finds="A function compiled four times or more, warm-up included; compiling inside a trace's steps",
    leaves="Nothing",
    seen_in=("compile", "stacks", "steps"),
    quotes=(_FAILED_GUARD,),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    pieces, has_repeats = (
        budget.sampled(Activity.COMPILING),
        budget.rows("FROM compilations WHERE process = $1 AND earlier > 0 LIMIT 1"),
    )
    causes = recompiles(budget.database, budget.process["process"]) if has_repeats else []
    counts = {_function(each): sum(it["count"] for it in causes if _function(it) == _function(each)) for each in causes}
    if causes := [each for each in causes if counts[_function(each)] >= assumptions.NORMAL_COMPILATIONS]:
        yield _with_causes(budget, pieces, causes)
    elif pieces and not budget.process["watched"]:
        yield Candidate(
            title="torch.compile compiles during the steps",
            remedy=Advice("Find the guard that fails with `stepscope run` and `stepscope compile`."),
            evidence=[f"Compiling takes {sampled_cost(budget, pieces)}."],
            cuts=cut(pieces, assumptions.STABLE_SHAPES.share),
            spread=assumptions.STABLE_SHAPES.spread,
            is_one_off=budget.came_once(pieces),
        )


def _function(cause: Recompile) -> object:
    return cause["function_file"], cause["function_line"]


def _with_causes(budget: StepBudget, pieces: list[SampledPiece], causes: list[Recompile]) -> Candidate:
    main, steps_since = causes[0], _steps_since(budget, max(each["last_ns"] for each in causes))
    is_one_off = steps_since >= _SETTLED * budget.times.steps or not pieces
    # Steps that compile early in a run pass for warm-up, and are in no mean.
    warmup_ns, evidence = sum(each["warmup_ns"] for each in causes), [main["reason"], *recompile_details(main)]
    if is_one_off:
        evidence.append(f"Nothing was compiled in the last {counted(steps_since, 'step')}.")
    else:
        evidence.append(f"Compiling takes {time_each_step(budget, total(pieces))} on average.")
    if main["guard"]:
        evidence.append(f"{_FAILED_GUARD} {main['guard']}.")
    if others := {(each["file"], each["line"]) for each in causes if each["kind"] != main["kind"]}:
        evidence.append(f"Other guards fail at {', '.join(sorted(map(at, others))[:3])}.")
    remedy: Remedy = Compile(dynamic=True) if main["kind"] == "size" else Advice(main["fix"])
    # Code for dynamic sizes takes about as long to compile as that for a few fixed ones, and runs more slowly.
    if is_one_off and main["kind"] == "size" and main["count"] <= _A_FEW_SIZES:
        too_short = _why_too_short(budget)
        remedy = (
            Compile(is_on=False)
            if too_short
            else Advice("Pad inputs to fewer shapes. With so few shapes, dynamic=True gains nothing.")
        )
        evidence += filter(None, [too_short])
    return Candidate(
        title=f"torch.compile {'compiled the same code again and again' if is_one_off else 'keeps recompiling'}",
        remedy=remedy,
        evidence=evidence,
        cuts=cut(pieces, assumptions.STABLE_SHAPES.share),
        spread=assumptions.STABLE_SHAPES.spread,
        place=(main["file"], main["line"]),
        warmup_ns=warmup_ns,
        is_one_off=is_one_off,
    )


def _why_too_short(budget: StepBudget) -> str | None:
    steps, step_ns = steps_once_compiled(budget.database, budget.scope, budget.process["process"])
    (compiling,) = budget.rows(
        f"SELECT coalesce(sum(duration_ns), 0) AS ns FROM {COMPILATIONS} WHERE process = $1 AND NOT is_earlier"
    )
    if not step_ns or compiling["ns"] < (assumptions.MOST_GAIN_OF_COMPILING - 1) * steps * step_ns:
        return None
    spent = f"{counted(steps, 'step')} take {duration(steps * step_ns)}"
    return f"All compiling took {duration(compiling['ns'])}, which cannot pay back in a run whose {spent}."


def _steps_since(budget: StepBudget, start_ns: int) -> int:
    query = "SELECT count(*) FROM steps WHERE process = ? AND start_ns > ? AND kind = ?"
    return int(budget.database.value(query, [budget.process["process"], start_ns, budget.scope.kind]))
