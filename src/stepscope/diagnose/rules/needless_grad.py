"""Autograd works for nothing."""

from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, enclosing_module, line_that_calls, rule
from stepscope.diagnose.remedies import FreezeWeights, Switch
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.diagnose.wording import main_operators


@rule(
    "needless_grad",
    finds="Autograd nodes that reach only weights in no optimizer; graphs that never run",
    leaves="Nothing of such a node, and half of a product with one needless gradient. A graph costs the recording of "
    f"its nodes, and {assumptions.KEEPING_ACTIVATIONS:.0%} on a CPU",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    for_keeping_activations = 0 if budget.on_gpu else assumptions.KEEPING_ACTIVATIONS
    yield from _weights_that_never_change(budget, for_keeping_activations)
    yield from _graphs_that_never_run(budget, for_keeping_activations)


def _weights_that_never_change(budget: StepBudget, for_keeping_activations: float) -> Iterator[Candidate]:
    operations = budget.operations()
    wholly = [each for each in operations if each.graph == "needless"]
    partly = [each for each in operations if each.graph == "partly_needless" and each.is_matrix_work]
    if not wholly and not partly:
        return
    module = enclosing_module(budget, {each.module for each in wholly or partly if each.is_matrix_work})
    forward = {each.forward for each in wholly}
    accumulating = [each for each in operations if "AccumulateGrad" in (each.node or "") and each.forward in forward]
    yield Candidate(
        title="Backward computes gradients that no optimizer uses",
        remedy=FreezeWeights(module),
        evidence=[
            f"Weights{f' in {module}' if module else ''} require gradients but are in no optimizer.",
            f"Their backward is mostly {main_operators([*wholly, *partly])}.",
        ],
        cuts=cut((each.forward for each in wholly if each.forward), for_keeping_activations)
        | cut(partly, assumptions.ONE_OF_TWO_GRADIENTS)
        | cut([*wholly, *accumulating], assumptions.FROZEN_WEIGHTS.share),
        spread=assumptions.FROZEN_WEIGHTS.spread,
        side="both",
        to_change=list(filter(None, [line_that_calls(budget, _outermost_untrained(budget, module))])),
    )


def _outermost_untrained(budget: StepBudget, module: str | None) -> str | None:
    """Widen a module to its whole model, if none of that is trained."""
    trained = {each.module for each in budget.all_operations if each.node and each.is_matrix_work and not each.graph}
    model = module and module.partition(".")[0]
    others = {row["model"] for row in budget.rows("FROM modules WHERE process = $1") if row["module"] in trained}
    return module if model in others else model


def _graphs_that_never_run(budget: StepBudget, for_keeping_activations: float) -> Iterator[Candidate]:
    operations, node_ns = budget.operations(), budget.recorded.host_costs.autograd_node_ns
    has_whole_steps = budget.scope.kind and (budget.recorded.steps.share > WHOLE_STEP).all()
    lacks_autograds_thread = (
        not budget.process["watched"] and budget.scope.kind == "train" and not any(each.node for each in operations)
    )
    cuts = {}
    if has_whole_steps and not lacks_autograds_thread:
        unused = [each for each in operations if each.graph == "unused" and not each.node]
        cuts = cut(unused, lambda each: node_ns / (each.host_ns + node_ns) + for_keeping_activations)
    # No window records evaluation, but the watch notes how much of its forward made a graph.
    for row in budget.rows(
        "SELECT sum(graph_ns) / sum(forward_ns) AS share FROM steps "
        "WHERE process = $1 AND steady AND kind = 'eval' HAVING sum(graph_ns) > 0"
    ):
        pieces = [
            each for each in budget.sampled(Activity.TORCH) if (each.step_kind, each.phase) == ("eval", "forward")
        ]
        cuts |= cut(pieces, min(row["share"], 1) * assumptions.KEEPING_ACTIVATIONS_IN_EVALUATION)
    if cuts:
        yield Candidate(
            title="Inference records a graph for a backward that never comes",
            remedy=Switch.INFERENCE_MODE,
            evidence=["Its results require gradients, so every activation is kept until they are dropped."],
            cuts=cuts,
            spread=assumptions.INFERENCE_MODE,
        )
