"""What holds for every rule."""

from dataclasses import FrozenInstanceError

import pytest

from made_steps import US, profile_of
from stepscope.analyses.common.scope import main_scope
from stepscope.diagnose.assumptions import MOST_PROFILER_EVENT_NS, USUAL_HOST
from stepscope.diagnose.budget.step_budget import load_budget
from stepscope.diagnose.findings import propose
from stepscope.diagnose.remedies import Autocast
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.savings import SavingEstimator
from support import ROOT


def budget_of(folder, step):
    profile = profile_of(folder, step)
    database, peaks = profile._loaded.database(), profile._loaded.peaks("fp32=10T,bf16=150T,bandwidth=1T")
    return load_budget(database, main_scope(database), database.rows("FROM processes")[0], peaks)


def proposed(budget):
    return propose(budget, SavingEstimator(budget))


def slow_product(timeline):
    timeline.launch("aten::mm", 10, 2000, **{"Input Dims": [[2000, 2000]] * 2, "Input type": ["float"] * 2})
    timeline.backward()


def test_each_file_of_rules_is_registered_under_its_own_name():
    assert {path.stem for path in (ROOT / "src/stepscope/diagnose/rules").glob("[!_]*.py")} == RULES.keys()


def test_a_remedy_has_the_arguments_for_applying_it(tmp_path):
    (proposal,), *_ = proposed(budget_of(tmp_path, slow_product))
    assert proposal.candidate.remedy == Autocast("cuda", "bfloat16", has_tf32=False)


def test_findings_leave_the_budget_as_it_was(tmp_path):
    budget = budget_of(tmp_path, slow_product)
    (first,), *_ = proposed(budget)
    (again,), *_ = proposed(budget)
    assert (again.saving, again.candidate.cuts) == (first.saving, first.candidate.cuts)
    with pytest.raises(FrozenInstanceError):
        budget.operations()[0].ns = 0


def test_a_claim_on_kernels_leaves_the_hosts_time_to_later_rules(tmp_path):
    budget = budget_of(tmp_path, slow_product)
    left = budget.without(budget.operations(), "work")
    assert (left.operations("work"), left.operations("host")) == ([], budget.operations())


def test_the_hosts_costs_are_measured_without_interrupted_calls(tmp_path):
    def step(timeline):
        for length in [6] * 9 + [500]:
            timeline.host(length, "aten::view")
            timeline.host(1, "aten::as_strided")
            timeline.launch("aten::relu", 10, 1)
        timeline.backward()

    costs = budget_of(tmp_path, step).recorded.host_costs
    assert (costs.profiler_event_ns, costs.runtime_call_ns) == (3 * US, 2 * US)
    assert costs.dispatch_ns == pytest.approx(USUAL_HOST.dispatch_ns * US / 650)


def test_too_few_calls_leave_the_usual_costs(tmp_path):
    assert budget_of(tmp_path, slow_product).recorded.host_costs == USUAL_HOST


def test_launches_that_block_do_not_measure_a_call(tmp_path):
    def step(timeline):
        for _ in range(10):
            timeline.launch("aten::relu", 10, 100, blocks=True)
        timeline.backward()

    assert budget_of(tmp_path, step).recorded.host_costs.runtime_call_ns == USUAL_HOST.runtime_call_ns


def test_views_that_compute_do_not_pass_for_the_profilers_cost(tmp_path):
    def step(timeline):
        for _ in range(5):
            timeline.host(400, "aten::select")  # as on a sparse tensor
        timeline.backward()

    assert budget_of(tmp_path, step).recorded.host_costs.profiler_event_ns == MOST_PROFILER_EVENT_NS


def test_short_launches_that_block_are_still_found(tmp_path):
    def step(timeline):
        for _ in range(20):
            timeline.launch("aten::relu", 10, 10, blocks=True)
        timeline.backward()

    proposals, *_ = proposed(budget_of(tmp_path, step))
    assert [each.candidate.title for each in proposals] == ["Every launch blocks"]
