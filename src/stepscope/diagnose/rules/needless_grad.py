"""Autograd works for nothing."""

from collections.abc import Iterator
from itertools import takewhile

from stepscope.diagnose.budget.pieces import Activity, Operation, is_matrix_work
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_operators

_NS_PER_NODE = 3_000
# Saved activations keep the allocator from reusing memory that is still in the cache.
_FOR_KEEPING_ACTIVATIONS = 0.08


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    yield from _for_weights_that_never_change(ledger)
    yield from _graphs_that_never_run(ledger)


def _for_weights_that_never_change(ledger: StepBudget) -> Iterator[Candidate]:
    operations = ledger.operations()
    wholly = [each for each in operations if each.graph == "needless"]
    # Of a product's two gradients, one is still needed.
    partly = [each for each in operations if each.graph == "partly_needless" and is_matrix_work(each)]
    if not wholly and not partly:
        return
    modules = {each.module for each in wholly or partly if is_matrix_work(each)}
    rows = ledger.rows("SELECT module, rtrim(model || '.' || path, '.') AS name FROM modules WHERE process = $1")
    names = [row["name"].split(".") for row in rows if row["module"] in modules]
    common = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False)))
    forward = {each.forward for each in wholly}
    accumulating = [each for each in operations if "AccumulateGrad" in (each.node or "") and each.forward in forward]
    yield Candidate(
        "needless_grad",
        "Backward computes gradients that no optimizer uses",
        "Call requires_grad_(False) on the weights that are not trained, or run that part under torch.no_grad().",
        [
            f"Weights{f' in {common}' if common else ''} require gradients but are in no optimizer.",
            f"Their backward is mostly {main_operators([*wholly, *partly])}.",
        ],
        cut((each for each in forward if each), _FOR_KEEPING_ACTIVATIONS * (not ledger.on_gpu))
        | cut(partly, 0.5)
        | cut([*wholly, *accumulating], 1),
        (0.85, 1.15),
        of="both",
    )


def _graphs_that_never_run(ledger: StepBudget) -> Iterator[Candidate]:
    is_whole = (ledger.stretch.steps.share > 0.99).all() and ledger.scope.kind
    operations = ledger.operations()
    unused = [each for each in operations if each.graph == "unused" and is_whole and not each.node]
    if not ledger.process["watched"] and ledger.scope.kind == "train" and not any(each.node for each in operations):
        unused = []  # the trace lacks autograd's thread
    cuts = cut(unused, lambda each: _NS_PER_NODE / (each.host_ns + _NS_PER_NODE) + _saved_share(ledger, each))
    for row in ledger.rows(
        "SELECT kind, sum(graph_ns) / sum(forward_ns) AS share FROM steps "
        "WHERE process = $1 AND steady AND kind = 'eval' GROUP BY kind HAVING sum(graph_ns) > 0"
    ):
        pieces = [each for each in ledger.sampled(Activity.TORCH) if (each.kind, each.phase) == ("eval", "forward")]
        cuts |= cut(pieces, min(row["share"], 1) * 2 * _FOR_KEEPING_ACTIVATIONS)
    if cuts:
        yield Candidate(
            "needless_grad",
            "Inference records a graph for a backward that never comes",
            "Run it under torch.inference_mode() or torch.no_grad(). That also frees its activations at once.",
            ["Its results require gradients, so every activation is kept until they are dropped."],
            cuts,
            (0.2, 2.5),
        )


def _saved_share(ledger: StepBudget, operation: Operation) -> float:
    return 0 if ledger.on_gpu else _FOR_KEEPING_ACTIVATIONS
