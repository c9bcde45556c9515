"""torch.compile compiles again and again, or breaks its graph."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.common.stacks import Line
from stepscope.diagnose.activities import evident_activity
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.samples import place_of
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest, total
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import at, counted, ms, seconds
from stepscope.store.database import literal

# A second compilation makes sizes dynamic, and a third is often for evaluation.
_USUAL_COMPILATIONS = 3
_SETTLED = 0.5  # of the steps: after so many without a compilation, it has stopped
# How the sentences begin that can quote the program, which a shared report leaves out.
QUOTING_SOURCE = _GUARD, _BREAK = "The last guard to fail was", "Here:"
_NS_PER_REGION = 60_000  # guards and wrappers, each time compiled code is entered


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    yield from _recompilations(ledger)
    yield from _graph_breaks(ledger)


def _recompilations(ledger: StepBudget) -> Iterator[Candidate]:
    repeats = ledger.rows(
        f"""
        SELECT compilations.*, {ORDINARY} AS steady FROM compilations
        LEFT JOIN steps ON steps.process = compilations.process
             AND compilations.start_ns BETWEEN steps.start_ns AND steps.end_ns
        WHERE compilations.process = $1 AND earlier > 0 AND (file, line) IN (
            SELECT (file, line) FROM compilations WHERE process = $1 AND earlier >= {_USUAL_COMPILATIONS}
        ) ORDER BY compilations.start_ns
        """
    )
    pieces = ledger.sampled(Activity.COMPILING)
    if not repeats and (ledger.process["watched"] or not pieces):
        return
    evidence, place = [f"Compiling takes {ledger.cost(pieces)}."], None
    warmup_ns, is_one_off = 0, ledger.came_once(pieces)
    if repeats:
        # Steps that compile early in a run pass for warm-up, and are in no mean.
        warmup_ns = sum(each["duration_ns"] for each in repeats if each["steady"] is False)
        last = repeats[-1]
        (since,) = ledger.rows(
            f"SELECT count(*) AS steps FROM steps WHERE process = $1 AND start_ns > {last['start_ns']:d} "
            f"AND kind = {literal(ledger.scope.kind or '')}"
        )
        is_one_off = since["steps"] >= _SETTLED * ledger.times.steps or not pieces
        compiled = f"{last['function']} at {at((last['file'], last['line']))} was compiled {last['earlier'] + 1} times"
        if is_one_off:
            evidence = [f"{compiled}, and not again in the last {counted(since['steps'], 'step')}."]
        else:
            evidence = [f"{compiled}, which takes {ms(total(pieces))} a step on average."]
            evidence += [f"It took {seconds(warmup_ns)} more in warm-up."] * bool(warmup_ns)
        evidence += [f"{_GUARD} {last['reason']}."] * bool(last["reason"])
        place = None if pieces else _calling_line(ledger) or (last["file"], last["line"])
    yield Candidate(
        "recompile",
        "torch.compile compiled the same code again and again" if is_one_off else "torch.compile keeps recompiling",
        "Pad inputs to a few fixed shapes or pass dynamic=True, and pass changing numbers as tensors.",
        evidence,
        cut(pieces, 1),
        (0.7, 1.15),
        place=place,
        warmup_ns=warmup_ns,
        is_one_off=is_one_off,
    )


def _calling_line(ledger: StepBudget) -> Line | None:
    rows = ledger.rows("SELECT stack, sum(weight_ns) AS ns FROM samples WHERE process = $1 AND step > 0 GROUP BY stack")
    stacks = ((ledger.stacks[row["stack"]], row["ns"]) for row in rows)
    compiling = (
        (place_of(frames), ns) for frames, ns in stacks if evident_activity(frames, None) is Activity.COMPILING
    )
    return next((place for place, _ in heaviest(compiling)), None)


def _graph_breaks(ledger: StepBudget) -> Iterator[Candidate]:
    stretch = ledger.stretch
    regions = int(stretch.named(stretch.events, lambda name: name.startswith("Torch-Compiled Region")).sum())
    breaks = ledger.rows(
        "SELECT file, line, min(reason) AS reason FROM graph_breaks WHERE process = $1 "
        "GROUP BY ALL ORDER BY count(*) DESC, file, line"
    )
    if not breaks or regions <= ledger.recorded_steps:
        return
    # Entering a region is paid for on the lines that call compiled code, in forward and again in backward.
    compiled = [each for each in ledger.operations() if each.is_compiled]
    lines = {each.place for each in compiled}
    affected = [each for each in ledger.operations() if each.place in lines]
    passes = 2 if any(each.node for each in affected) else 1
    lost = passes * _NS_PER_REGION * (regions / ledger.recorded_steps - 1)
    first = breaks[0]
    yield Candidate(
        "recompile",
        "Graph breaks split the compiled code",
        "Move this out of the compiled function, or write it with tensors; fullgraph=True shows each break.",
        [
            f"A step enters {counted(regions / ledger.recorded_steps, 'compiled region')}.",
            f"{_BREAK} {first['reason']}.",
        ],
        cut(affected, min(lost / max(total(affected), 1), 0.8)),
        (0.4, 2.5),
        place=(first["file"], first["line"]),
    )
