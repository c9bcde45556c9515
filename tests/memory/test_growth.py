"""Leaks are told from warm-up, measured, and traced to the line that keeps the tensors."""

import random

import pytest

import programs
from memory.saved_tensors import SHOWS_SAVED_TENSORS, needs_saved_tensors
from stepscope.contract.growth import growth, undisturbed
from support import warning_counts

KIB, MIB = 1 << 10, 1 << 20


def series(size_at, steps=60):
    return [(step, int(size_at(step))) for step in range(steps)]


@pytest.mark.parametrize(
    "size_at",
    [
        lambda step: 900 * MIB,
        lambda step: min(step, 30) * MIB,  # a cache that fills
        lambda step: min(step, 50) * MIB,
        lambda step: 100 * MIB * (step >= 40),  # one late allocation
        lambda step: step % 25 * MIB,  # results that are gathered for an epoch
        lambda step: step % 30 * MIB,  # and the run ends as the second is full
        lambda step: 100 * step,
        lambda step: -step * MIB,
    ],
)
def test_these_are_no_growth(size_at):
    assert growth(series(size_at), 16 * KIB) is None


def test_batches_of_random_size_are_no_growth():
    noise = random.Random(0)
    found = [growth(series(lambda _: noise.random() * 500 * MIB, steps), 16 * KIB) for steps in (9, 20, 100) * 300]
    assert sum(map(bool, found)) <= 1


@pytest.mark.parametrize(
    ("size_at", "per_step"),
    [
        (lambda step: step * MIB, MIB),
        (lambda step: 500 * MIB * min(step, 3) + step * 8 * KIB, 8 * KIB),  # behind a far larger warm-up
        (lambda step: max(step - 40, 0) * MIB, MIB),  # from late on
        (lambda step: step // 4 * 4 * MIB, MIB),  # in every fourth step
        (lambda step: (step + step * 7 % 3) * MIB, MIB),
    ],
)
def test_growth_is_measured(size_at, per_step):
    assert growth(series(size_at), 16 * KIB).bytes_per_step == pytest.approx(per_step, rel=0.1)


def test_what_a_window_leaves_behind_is_cut_out():
    readings = [(0, 10, False), (1, 11, False), (4, 900, True), (5, 901, False), (5, 902, False)]
    assert undisturbed(readings) == [(0, 10), (1, 11), (2, 12)]


def train(tmp_path, in_loop, before="", steps=24, flags=()):
    body = f"""
{before}
def main():
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 8))
    optimizer = torch.optim.Adam(model.parameters())
    kept, total = [], 0
    for step in range({steps}):
        x = torch.randn(256, 64)
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {in_loop}
main()
"""
    run = programs.record(tmp_path, body, *flags)
    return run, run.profile.memory().growth


@needs_saved_tensors
def test_a_list_of_losses_that_never_went_through_backward(tmp_path):
    run, (leak,) = train(tmp_path, "check = model(x).sum()  # makes\n        kept.append(check)  # keeps")
    assert leak["bytes_per_step"] == pytest.approx(256 * (1024 + 64) * 4, rel=0.02)  # the hidden layer, and x
    assert (leak["file"], leak["line"], leak["holder"]) == (str(run.script), run.line("keeps"), "list")
    assert leak["has_graph"]
    assert (leak["allocated_at"][0]["line"], leak["allocated_at"][0]["bytes_per_step"]) == (run.line("makes"), MIB + 4)
    assert f"program.py:{run.line('keeps')} in main keeps adding to a list" in " ".join(run.process.stderr.split())
    assert run.sql("SELECT max(step) < 20 FROM steps WHERE recorded > 0") == [(True,)]


@pytest.mark.skipif(SHOWS_SAVED_TENSORS, reason="this torch shows what autograd has saved")
def test_an_older_torch_gives_the_allocating_line_and_says_why(tmp_path):
    run, (leak,) = train(tmp_path, "check = model(x).sum()  # makes\n        kept.append(check)")
    assert (leak["line"], leak["holder"]) == (run.line("makes"), None)
    assert "saved_tensors_unsupported" in run.warnings


def test_a_list_of_losses_after_backward_keeps_only_the_graphs_nodes(tmp_path):
    run, (leak,) = train(tmp_path, "kept.append(loss)  # keeps", steps=60)
    assert (leak["line"], leak["has_graph"]) == (run.line("keeps"), True)
    assert 2 * KIB < leak["bytes_per_step"] < 20 * KIB


@needs_saved_tensors
def test_a_running_total_that_is_not_detached(tmp_path):
    run, (leak,) = train(tmp_path, "check = model(x).sum()\n        total += check  # keeps\n        mean = total / 9")
    assert (leak["line"], leak["holder"]) == (run.line("keeps"), "graph")
    assert leak["bytes_per_step"] == pytest.approx(256 * (1024 + 64) * 4, rel=0.02)


@pytest.mark.slow
def test_a_cache_in_another_function(tmp_path):
    cache = """
class Features:
    def __init__(self):
        self.seen = {}
    def remember(self, key, value):
        self.seen[key] = value  # keeps
features = Features()
"""
    run, (leak,) = train(tmp_path, "features.remember(step, {'all': x.repeat(1, 4)})  # makes", cache)
    assert (leak["line"], leak["function"], leak["holder"]) == (run.line("keeps"), "Features.remember", "dict")
    assert leak["bytes_per_step"] == pytest.approx(256 * KIB, rel=0.02)
    assert [(each["line"], each["bytes_per_step"]) for each in leak["allocated_at"]] == [(run.line("makes"), 256 * KIB)]


RETURNING = """
import collections, gc, weakref
model = nn.Linear(64, 1024)
def step(rows=256):
    result = model(torch.randn(rows, 64))
    result.sum().backward()
    return result
"""


def test_one_tensor_that_grows_in_a_loop_that_holds_each_steps_result(tmp_path):
    body = """
cache = torch.zeros(0, 1024)
for _ in range(24):
    result = step()
    cache = torch.cat([cache, result.detach()[:64]])  # keeps
"""
    run = programs.record(tmp_path, RETURNING + body)
    (leak,) = run.profile.memory().growth
    assert (leak["holder"], [each["line"] for each in leak["allocated_at"]]) == (None, [run.line("keeps")])
    assert leak["bytes_per_step"] == pytest.approx(256 * KIB, rel=0.05)


@pytest.mark.slow
def test_batches_in_order_of_size_are_no_leak(tmp_path):
    run = programs.record(tmp_path, RETURNING + "for index in range(40):\n    result = step(64 + 8 * index)")
    assert run.profile.memory().growth == []


@pytest.mark.slow
def test_a_late_leak_is_not_blamed_on_a_buffer_that_filled_early(tmp_path):
    body = """
recent, kept = collections.deque(maxlen=20), []
for index in range(200):
    recent.append(step().detach())
    if index > 70:
        kept.append(torch.ones(200_000))  # keeps
"""
    run = programs.record(tmp_path, RETURNING + body)
    result = run.profile.memory()
    assert [leak["line"] for leak in result.growth] == [run.line("keeps")]
    assert "memory_rose_later" in warning_counts(result)


def test_a_list_for_each_epoch_is_no_leak_and_dies_when_the_program_drops_it(tmp_path):
    body = """
gc.disable()
for epoch in range(2):
    results = []
    print(epoch and first() is None)
    for _ in range(30):
        results.append(step().detach())
    first = weakref.ref(results[0])
"""
    run = programs.record(tmp_path, RETURNING + body)
    assert run.sql("SELECT holder FROM keepers") == [("list",)]
    assert (run.process.stdout, run.profile.memory().growth) == ("0\nTrue\n", [])


def test_an_evaluation_without_no_grad_beside_an_idle_optimizer(tmp_path):
    body = """
optimizer, kept = torch.optim.SGD(model.parameters(), lr=1), []
for _ in range(100):
    kept.append(model(torch.randn(64, 64)))  # keeps
"""
    run = programs.record(tmp_path, RETURNING + body)
    assert [leak["line"] for leak in run.profile.memory().growth] == [run.line("keeps")]


@pytest.mark.parametrize(("texts", "tokens", "leaks"), [(1, 40, 0), (8, 5, 1)])
@pytest.mark.slow(keep=1)
def test_a_cache_may_grow_within_one_generated_text_only(tmp_path, texts, tokens, leaks):
    body = f"""
model, cache = nn.Linear(16, 16), []
with torch.no_grad():
    for length in ([32] + [1] * {tokens}) * {texts}:
        model(torch.ones(1, length, 16))
        cache.append(torch.ones(1 << 18))
"""
    run = programs.record(tmp_path, body)
    assert run.kinds == ("p" + "d" * tokens) * texts and run.sql("FROM growth")
    assert len(run.profile.memory().growth) == leaks


def test_without_windows_the_watch_still_gives_the_rate(tmp_path):
    _, (leak,) = train(tmp_path, "kept.append(torch.ones(1 << 18))", flags=("--window-steps", "0"))
    assert leak["bytes_per_step"] == pytest.approx(MIB, rel=0.05)
    assert (leak["was_examined"], leak["line"]) == (False, None)


def test_a_healthy_loop_raises_nothing_and_gets_no_later_window(tmp_path):
    run, leaks = train(tmp_path, "kept.append((loss.item(), loss.detach()))", steps=200)
    assert leaks == []
    # The memory window comes before the operators' window, or straight after it where malloc gives pages back.
    recorded = [step for (step,) in run.sql("SELECT step FROM steps WHERE recorded > 0 AND step > 0 ORDER BY 1")]
    assert recorded in ([2, 5, 6, 7, 8, 9], [5, 6, 7, 8, 9, 10])
    assert "grows" not in run.process.stderr
