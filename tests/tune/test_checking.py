"""The verdict on results, from real training that is changed harmlessly or corrupted."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch import nn

from stepscope.capture.trial.evidence import Sampled
from stepscope.contract.trials import Evidence, Precision
from stepscope.tune.measuring.checking import check, nudge_for

FLOAT32 = Precision(weights=2.0**-23)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On operators this small, a second thread is only waited for."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def trained(change="", seed=0, nudge=0.0, steps=24, data_seed=None):
    """The bias before the normalisation has no gradient, so Adam moves it by rounding alone."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 32), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(32, 10))
    if data_seed is not None:
        torch.manual_seed(data_seed)
    images, labels = torch.randn(steps, 16, 3, 8, 8), torch.randint(10, (steps, 16))
    model[4].bias.requires_grad_(change != "a frozen bias")
    model[1].momentum = 0.2 if change == "other running statistics" else 0.1
    if change == "channels_last":
        model.to(memory_format=torch.channels_last)
    rate = 1e-3 * (1.1 if "learning rate" in change else 1)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=change == "fused", foreach=change == "foreach")
    sampled = Sampled(nudge)
    sampled.meet([model], [optimizer])
    for step in range(steps):
        at = (step + 1) % steps if change == "other order" else step
        rows = slice(15 if change == "a dropped sample" else 16)
        if not (change == "no zero_grad" or (change == "a late missing zero_grad" and step == 20)):
            optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if "bf16" in change else contextlib.nullcontext():
            sampled.add_output(step, 0, output := model(images[at, rows]))
            loss = nn.functional.cross_entropy(output, labels[at, rows])
        loss = loss * float("nan") if change == "a late NaN" and step == steps - 1 else loss
        sampled.add_loss([loss])
        loss.backward()
        if change != "no update":
            optimizer.step()
        if sampled.count_update():
            sampled.add_weights("early", [model], [optimizer])
    sampled.add_weights("last", [model], [optimizer])
    precision = dataclasses.replace(FLOAT32, autocast=2.0**-7) if "bf16" in change else FLOAT32
    return Evidence(sampled.losses(), sampled.outputs(), {}, sampled.weights(), {}, True, precision, [], 0, 0, [])


def inferred(alter=lambda output, step: output, nudge=0.0):
    torch.manual_seed(0)
    model, sampled = nn.Linear(16, 300), Sampled(nudge)
    sampled.meet([model], [])
    with torch.inference_mode():
        for step in range(8):
            sampled.add_output(step, 0, {"logits": alter(model(torch.randn(4, 5, 16)), step)})
    return Evidence([], sampled.outputs(), {}, sampled.weights(), {}, False, FLOAT32, [], 0, 0, [])


@functools.cache
def references(seed):
    return trained(seed=seed), trained(seed=seed, nudge=nudge_for(FLOAT32))


def verdicts(change):
    return {check(*references(seed), trained(change, seed), is_whole=True).results for seed in range(3)}


@pytest.mark.parametrize("change", ["", "fused", "foreach", "channels_last"])
def test_reordered_rounding_is_the_same(change):
    assert verdicts(change) == {"same"}


@pytest.mark.parametrize(
    "change",
    [
        "a tenth more learning rate",
        "bf16 and a tenth more learning rate",
        "a frozen bias",
        "other running statistics",
        "other order",
        "a dropped sample",
        "no zero_grad",
        "a late missing zero_grad",
        "a late NaN",
        "no update",
    ],
)
def test_corruption_is_caught(change):
    assert verdicts(change) == {"different"}


def test_a_hyperparameter_that_a_short_trial_would_not_show_is_compared_exactly():
    def with_decay(decay):
        sampled, model = Sampled(0), nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=not decay)
        sampled.meet([model], [optimizer])
        sampled.add_weights("early", [model], [optimizer])
        return [dataclasses.replace(each, hyperparameters=sampled.hyperparameters) for each in references(0)]

    verdict = check(*with_decay(0.01), with_decay(0)[0], is_whole=True)
    assert (verdict.results, verdict.remark) == ("different", "Its optimizer has another weight_decay.")


def test_a_lower_precision_is_close_by_the_largest_change_of_the_loss():
    (baseline, control), changed = references(0), trained("bf16")
    verdict = check(baseline, control, changed, is_whole=True)
    largest = max(abs(new / old - 1) for old, new in zip(baseline.losses, changed.losses, strict=True))
    assert (verdict.results, verdict.differs_in) == ("close", "loss")
    assert verdict.difference == pytest.approx(largest, rel=0.2)


def test_a_baseline_that_never_repeats_itself_verifies_nothing():
    baseline, control, changed = (trained(data_seed=each) for each in (1, 2, 3))
    assert check(baseline, control, changed, is_whole=True).results == "unverified"


@pytest.mark.parametrize("missing", [{"weights": {}}, {"losses": []}, {"losses": [float("nan")] * 24}])
def test_missing_evidence_is_no_pass(missing):
    baseline, control = (dataclasses.replace(each, **missing) for each in references(0))
    assert check(baseline, control, baseline, is_whole=True).results == "unverified"


@pytest.mark.parametrize(
    ("alter", "results"),
    [
        (lambda output, step: output, "same"),
        (lambda output, step: output[:, -1:], "same"),
        (lambda output, step: output * 1.001, "close"),
        (lambda output, step: output * (2 if step == 7 else 1), "different"),
        (lambda output, step: output.flip(0), "different"),
        (lambda output, step: output.index_put(tuple(torch.tensor([[1], [2], [3]])), torch.tensor(50.0)), "different"),
        (lambda output, step: output[:2], "unverified"),
        (lambda output, step: None, "unverified"),
    ],
)
def test_outputs_decide_where_nothing_is_trained(alter, results):
    assert check(inferred(), inferred(nudge=nudge_for(FLOAT32)), inferred(alter), is_whole=True).results == results


def test_outputs_that_are_all_zero_show_nothing():
    zeros = inferred(lambda output, step: output * 0)
    assert check(zeros, zeros, zeros, is_whole=True).results == "unverified"
