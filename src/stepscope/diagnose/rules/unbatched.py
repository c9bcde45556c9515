"""Items that go through a model one at a time, so that its weights are read and its operators called for each."""

from collections import Counter
from collections.abc import Iterator

from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity, is_in_an_environment
from stepscope.diagnose.budget.pieces import Operation, Piece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import (
    Candidate,
    cut,
    enclosing_module,
    is_most_of,
    line_that_calls,
    rule,
    with_backward,
)
from stepscope.diagnose.remedies import Advice, Switch
from stepscope.diagnose.wording import a_step, work_each_step

_FEWEST_ITEMS = 16  # in a run
_FEWEST_PROMPTS = 3
_FEWEST_IN_A_STEP = 4
_WORTH_BATCHING = 0.3  # of the items' time
# Evaluation's batches must be this many times smaller than training's, and its samples that many times slower.
_SMALLER_BATCH = 12
_SLOWER_SAMPLE = 2
_MORE_ENVIRONMENTS = Advice(
    "Step more environments side by side, as gymnasium's vector environments do, so that the policy acts for all "
    "at once."
)


@rule(
    "unbatched",
    finds="A model that is given one item at a time, in every step, in a loop within a step, or for each prompt of "
    "`generate()`, unless an item needs the last one's result; evaluation in far smaller batches than training",
    leaves=f"One call, and one reading of the weights, for up to {assumptions.ITEMS_IN_A_BATCH} items; "
    "training's time per sample",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if budget.process["watched"]:  # A few steps of a trace do not show whether more items were waiting.
        yield from _single_items(budget)
    yield from _evaluation_in_small_batches(budget)


def _single_items(budget: StepBudget) -> Iterator[Candidate]:
    operations = [each for each in budget.operations("both") if each.phase != "optimizer"]
    forward = [each for each in operations if not each.node]
    calls = Counter((each.step, each.place, each.module, each.name) for each in forward)
    looped = [each for each in forward if calls[each.step, each.place, each.module, each.name] >= _FEWEST_IN_A_STEP]
    layers = [each for each in forward if each.is_matrix_work and each.module >= 0 and each.shapes]
    if items := _items_in_single_steps(budget, layers):
        noun = "prompt" if budget.scope.kind == "decode" else "item"
        singly, opening = forward, f"The model gets {counted(items, noun)} one after another."
        between = [each for each in budget.sampled(Activity.TORCH) if each.step_kind != "train"]
    else:
        in_loops = set(looped)
        layers, between = [each for each in layers if each in in_loops and _has_one_item(each)], []
        modules, places = {each.module for each in layers}, {each.place for each in layers}
        singly = [each for each in looped if each.module >= 0 or each.place in places] if modules else []
        items = min((calls[each.step, each.place, each.module, each.name] for each in layers), default=0)
        opening = f"{a_step(budget)} calls the same layers {items:,} times, each time for one item."
    if not layers or (budget.scope.kind != "decode" and _needs_the_last_result(budget, layers, forward)):
        return
    affected = with_backward(singly, operations)
    cuts: dict[Piece, float] = cut(affected, lambda each: _saved_by_batching(budget, each, items))
    saved = sum(each.ns * cuts[each] for each in affected) / max(sum(each.ns for each in affected), 1)
    if saved < _WORTH_BATCHING and not budget.on_gpu:
        return
    evidence = [opening, f"That takes {work_each_step(budget, affected)}."]
    if is_most_of(sum(each.work_ns for each in layers if _reads_longer(each)), sum(each.work_ns for each in layers)):
        evidence.append("Its matrix products spend their time reading weights, which a batch would read once.")
    yield Candidate(
        title="Items go through the model one at a time",
        remedy=_MORE_ENVIRONMENTS if _has_an_environment(budget) else Switch.LARGER_BATCHES,
        evidence=evidence,
        cuts=cuts | cut(between, lambda each: saved if each.step_kind == budget.scope.kind else 0),
        spread=assumptions.BATCHED_ITEMS,
        side="both",
        place=line_that_calls(budget, enclosing_module(budget, {each.module for each in layers})),
    )


def _items_in_single_steps(budget: StepBudget, layers: list[Operation]) -> int:
    """Count the items if each step has one, or else return 0. A batch of one in training is a choice about learning."""
    kind, fewest = ("prefill", _FEWEST_PROMPTS) if budget.scope.kind == "decode" else (budget.scope.kind, _FEWEST_ITEMS)
    if kind not in ("inference", "eval", "prefill"):
        return 0
    (steps,) = budget.rows(
        f"SELECT count(*) AS count, median(samples) AS batch FROM steps WHERE process = $1 AND kind = '{kind}'"
    )
    in_single = sum(each.work_ns for each in layers if _has_one_item(each))
    is_single = steps["batch"] == 1 or is_most_of(in_single, sum(each.work_ns for each in layers))
    return int(steps["count"]) if is_single and steps["count"] >= fewest else 0


def _has_one_item(layer: Operation) -> bool:
    given = layer.shapes[1 if layer.short_name == "addmm" and len(layer.shapes) > 1 else 0]
    return len(given) == 1 or given[0] == 1 or (layer.family == "recurrent" and given[1:-1] == (1,))


def _needs_the_last_result(budget: StepBudget, layers: list[Operation], forward: list[Operation]) -> bool:
    """A chain through Python's numbers is not in the data flow, but overlapping inputs or a drawn token show it."""
    told = [row["is_chained"] for each in layers for row in budget.inspected.calls_like(each)[:1]]
    is_loaded = budget.scope.kind != "train" and budget.times.phases.get((budget.scope.kind or "", "input"))
    may_be_a_rollout = not is_loaded and (not budget.inspected.window or budget.inspected.window["inputs_overlap"])
    draws_tokens = {"embedding", "multinomial"} <= {each.short_name for each in forward}
    return is_most_of(told.count(True), len(told) - told.count(None)) or may_be_a_rollout or draws_tokens


def _reads_longer(operation: Operation) -> bool:
    """A product runs at its peak only once it computes for several times as long as it reads."""
    return (operation.memory_ns or 0) * assumptions.COMPUTING_PER_READING > (operation.compute_ns or 0)


def _saved_by_batching(budget: StepBudget, operation: Operation, items: int) -> float:
    host, items = budget.recorded.host_costs, min(items, assumptions.ITEMS_IN_A_BATCH)
    spent_ns = max(operation.work_ns if budget.on_gpu else operation.host_ns + host.call_ns, 1)
    if budget.on_gpu:
        batched_ns = min((operation.compute_ns or 0) / assumptions.BATCHED_SHARE_OF_PEAK, spent_ns)
    else:
        batched_ns = operation.batched_ns(host, assumptions.BATCHED_SHARE_OF_PEAK)
    return (1 - batched_ns / spent_ns) * (1 - 1 / items)


def _has_an_environment(budget: StepBudget) -> bool:
    is_seen = any(is_in_an_environment(each.frames, each.callee) for each in budget.all_sampled)
    return is_seen or budget.steps_are_cycles


def _evaluation_in_small_batches(budget: StepBudget) -> Iterator[Candidate]:
    """No window records evaluation, but training's forward shows what a sample costs in a full batch."""
    rows = budget.rows(
        """
        SELECT kind, median(samples) AS batch, sum(forward_ns) / sum(samples) AS ns FROM steps
        WHERE process = $1 AND steady AND samples > 0 GROUP BY kind
        """
    )
    kinds = {row["kind"]: row for row in rows}
    if not ((training := kinds.get("train")) and (evaluation := kinds.get("eval"))):
        return
    if _SMALLER_BATCH * evaluation["batch"] <= training["batch"] and evaluation["ns"] > _SLOWER_SAMPLE * training["ns"]:
        pieces = [each for each in budget.sampled(Activity.TORCH) if each.step_kind == "eval"]
        slow, quick, acts = duration(evaluation["ns"]), duration(training["ns"]), _has_an_environment(budget)
        yield Candidate(
            title=f"{'The agent acts' if acts else 'Evaluation runs'} in batches of {evaluation['batch']:,.0f}",
            remedy=_MORE_ENVIRONMENTS if acts else Switch.LARGER_BATCHES,
            evidence=[f"A sample's forward takes {slow} there, and {quick} in training."],
            cuts=cut(pieces, 1 - training["ns"] / evaluation["ns"]),
            spread=assumptions.LARGER_EVALUATION_BATCHES,
        )
