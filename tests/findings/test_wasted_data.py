"""Work that moves more data than its result needs, in operators that torch really recorded."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stepscope
from stepscope.analyses.common.scope import main_scope
from stepscope.diagnose.budget.step_budget import load_budget
from stepscope.diagnose.rules.slow_op import wasted_data
from stepscope.peaks.peak import Peaks

ROWS, TABLE = torch.randn(256, 64), torch.randn(512, 64)
TOKENS, LINEAR = torch.randint(512, (256,)), nn.Linear(64, 512)


def grow():
    kept = torch.zeros(40_000, 64)
    for _ in range(4):
        kept = torch.cat([kept, ROWS])


def share_out():
    together = LINEAR(ROWS.view(32, 8, 64))
    return together[:, 0].relu() + together[:, 1].relu()


CASES = {
    "distances by broadcasting": (lambda: (ROWS[:, None] - TABLE).square().sum(-1), "only to be reduced"),
    "one-hot product": (lambda: F.one_hot(TOKENS, 512).float() @ TABLE, "only to be reduced"),
    "diagonal matrix": (lambda: torch.diag(ROWS[:, 0]) @ ROWS, "only to be reduced"),
    "repeated weights": (lambda: torch.bmm(ROWS[:, None], TABLE.T.repeat(256, 1, 1)), "only to be reduced"),
    "sort for the top": (lambda: (ROWS @ TABLE.T).argsort()[:, :5].sum(), "thrown away"),
    "diagonal of a product": (lambda: (ROWS @ ROWS.T).diagonal().sum(), "thrown away"),
    "logits of every position": (lambda: LINEAR(ROWS.view(8, 32, 64))[:, -1].softmax(-1), "thrown away"),
    "growing tensor": (grow, "grows by being copied"),
    "distances by cdist": (lambda: torch.cdist(ROWS, TABLE), None),
    "additive attention": (lambda: (ROWS[:, None] + TABLE).tanh().sum(-1), None),
    "bias and mask": (lambda: (ROWS @ TABLE.T + TABLE[:, 0]).softmax(-1).sum(), None),
    "shifted logits": (lambda: LINEAR(ROWS.view(8, 32, 64))[:, :-1].softmax(-1), None),
    "a result that is shared out": (share_out, None),
}


@pytest.fixture(scope="module")
def titles(tmp_path_factory):
    """By case. Each is a step of one profile."""
    with stepscope.profile(output=tmp_path_factory.mktemp("waste") / "run") as profile:
        for case, _ in [(int, None), *CASES.values()]:  # the first step is warm-up
            case()
            torch.ones(1, requires_grad=True).sum().backward()
            profile.step()
    database = profile.load()._loaded.database()
    budget = load_budget(database, main_scope(database), database.rows("FROM processes")[0], Peaks())
    names = [list(CASES)[number - 1] for number in budget.recorded.steps.number]
    return {
        name: [waste.title for waste in wasted_data([each for each in budget.operations() if each.step == position])]
        for position, name in enumerate(names)
    }


@pytest.mark.parametrize("name", CASES)
def test_waste_is_told_from_necessary_work(titles, name):
    expected = CASES[name][1]
    assert [expected in title for title in titles[name]] == [True] if expected else titles[name] == []
