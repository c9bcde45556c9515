"""Findings about work that runs well and need not run, on programs that really run. Each fault is most of its step."""

import os
import textwrap

import pytest

from findings.promises import check_promises
from programs import record
from stepscope.diagnose.budget.step_budget import StepBudget

TRAIN = """
def train(model, loss_of, optimizer=torch.optim.SGD, steps=16):
    optimizer = optimizer(model.parameters(), lr=0.01)
    for step in range(steps):
        loss_of(step).backward()  # backward
        optimizer.step()
        optimizer.zero_grad()
"""


def recorded(folder, body):
    return record(folder, TRAIN + textwrap.dedent(body))


def finding(run, kind):
    """Its line, its lines to change and its words."""
    (found,) = [each for each in check_promises(run.profile) if each["kind"] == kind]
    words = " ".join([found["title"], *found["evidence"], found["fix"]])
    return found["line"], [each["line"] for each in found["lines_to_change"]], words


def kinds(run):
    return {each["kind"] for each in run.profile.summary().findings}


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    body = """
    from torch.utils.checkpoint import checkpoint
    MAX_LENGTH = 64
    ENCODED = str("BLOB=")
    def collate(lengths):
        rows = [torch.randint(1, 99, (length,)) for length in lengths]
        return torch.stack([nn.functional.pad(row, (0, MAX_LENGTH - len(row))) for row in rows])  # pads
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.wide, self.narrow = nn.Embedding(99, 128), nn.Linear(128, 512), nn.Linear(512, 128)
        def block(self, hidden):
            return self.narrow(self.wide(hidden).relu()).tanh()  # block
        def forward(self, ids):
            return checkpoint(self.block, self.table(ids), use_reentrant=False)  # checkpoint
    model = Tagger()
    train(model, lambda step: model(collate([8, 24, 16, 16] * 3)).sum(), steps=30)
    """
    # The search for the line to change must get past encoded data.
    return recorded(tmp_path_factory.mktemp("padded"), body.replace("BLOB", "A" * 200_000))


def test_padding_has_its_counts_and_the_line_that_pads(padded):
    line, to_change, words = finding(padded, "padding")
    assert (line, to_change) == (padded.line("block"), [padded.line("pads")])
    assert "75% of each batch" in words and "padded to 64 tokens, of which 16 are real" in words
    assert f"The change is probably at {padded.script}:{padded.line('pads')}" in " ".join(padded.process.stderr.split())


def test_checkpointing_has_the_memory_that_turning_it_off_would_take(padded):
    line, to_change, _ = finding(padded, "checkpointing")
    assert padded.line("checkpoint") in (line, *to_change)
    # Backward needs the ReLU's result and the tanh's, for 12 sequences of 64 positions.
    ((kept, spare),) = padded.sql("SELECT checkpointed_bytes, spare_bytes FROM inspections")
    assert kept == pytest.approx(12 * 64 * (512 + 128) * 4, rel=0.25) and spare > 100 * kept


def test_a_file_that_has_changed_since_gives_no_line_to_change(padded):
    before = padded.script.stat()
    os.utime(padded.script)
    try:
        assert finding(padded, "padding")[1] == []
    finally:
        os.utime(padded.script, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_rebuilt_table_and_logits_that_nobody_reads(tmp_path):
    body = """
    def table():
        return torch.outer(torch.arange(4096.0), torch.arange(256.0) / 999).erfc().asinh()[:32, :64]  # builds
    head = nn.Linear(64, 2000)
    def loss_of(step):
        hidden = torch.randn(8, 32, 64) + table()  # asks
        return head(hidden)[:, -1].sum()  # logits
    train(head, loss_of, steps=24)
    """
    run = recorded(tmp_path, body)
    assert finding(run, "unchanging")[:2] == (run.line("builds"), [run.line("asks")])
    line, _, words = finding(run, "unread")
    assert line == run.line("logits") and "3.1% of its rows" in words


def test_denormals_are_blamed_only_where_their_operator_is_slow(tmp_path):
    body = """
    import gc
    model, tiny, usual = mlp(), torch.full((1024, 1024), 1e-41), torch.ones(1024, 1024)
    def loss_of(step):
        small = tiny * 2; step % 2 and gc.collect(1)  # denormal
        large = usual * 2
        return model(torch.ones(4)).sum() + small[0, 0] + large[0, 0]
    train(model, loss_of)
    """
    run = recorded(tmp_path, body)

    def found(peak):
        """Not every processor is slowed by them, so the peak decides what is slow."""
        return [each for each in run.profile.summary(peak=peak).findings if each["kind"] == "denormals"]

    (denormals,) = found("fp32=100T,bandwidth=10T")
    assert denormals["line"] == run.line("denormal") and "set_flush_denormal" in denormals["fix"]
    assert denormals["evidence"][0] == "Up to 100.0% of a tensor's values are denormal."
    assert found("fp32=1M,bandwidth=1M") == []


INFERENCE = """
model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(6))).requires_grad_(False)
x = torch.randn({rows}, 768)
for step in range(40):
    {statement}  # call
"""


def test_single_items_are_found(tmp_path):
    run = record(tmp_path, INFERENCE.format(rows=1, statement="model(torch.randn(1, 768)).sum().item()"))
    line, _, words = finding(run, "unbatched")
    assert line == run.line("call") and "40 items" in words and "reading weights" in words


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("rows", "statement"),
    [
        (1, "x = model(x).tanh()"),
        (1, "x = torch.tensor([[*x[0, 1:].tolist(), model(x)[0, 0].item()]])"),
        (32, "model(x)"),
    ],
)
def test_neither_a_chain_nor_a_benchmark_of_one_input_is_needless(tmp_path, rows, statement):
    run = record(tmp_path, INFERENCE.format(rows=rows, statement=statement))
    assert run.sql("SELECT steps FROM inspections") == [(2,)]
    assert not kinds(run) & {"unbatched", "unchanging", "unread"}


@pytest.mark.slow
@pytest.mark.parametrize("grows", [True, False])
def test_a_line_that_grows_is_told_from_one_that_is_only_slow(tmp_path, grows):
    body = f"""
    model, history = mlp(), [0.5] * {0 if grows else 1_000_000}
    def loss_of(step):
        history.extend([0.5] * {40_000 * grows})
        sum(history); max(history)  # metric
        return model(torch.ones(20_000, 4)).sum()
    train(model, loss_of, steps=60)
    """
    run = recorded(tmp_path, body)
    assert finding(run, "growth" if grows else "python")[0] == run.line("metric")
    assert ("growth" in kinds(run)) == grows


@pytest.mark.slow
def test_batches_that_are_sorted_by_length_are_no_growth(tmp_path):
    body = """
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(256, 256)
        def forward(self, x):
            x = self.project(x)
            return (x @ x.mT).softmax(-1) @ x
    model = Attention()
    train(model, lambda step: model(torch.ones(4, 40 + 8 * step, 256)).sum(), steps=60)
    """
    run = recorded(tmp_path, body)
    steps = [each["duration_ns"] for each in run.steps if each["steady"]]
    assert steps[-1] > 3 * steps[0] and "growth" not in kinds(run)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "fused=True"])
def test_a_large_embedding_is_made_sparse_and_not_fused(tmp_path, options):
    body = f"""
    ROWS = 20_000
    small = nn.Embedding(10, 64)
    table = nn.Embedding(ROWS, 64)  # made
    train(table, lambda step: table(torch.randint(ROWS, (2000,))).sum(),  # lookup
          lambda weights, lr: torch.optim.Adam(weights, {options}))
    """
    run = recorded(tmp_path, body)
    line, to_change, words = finding(run, "dense_grad")
    assert (line, to_change) == (run.line("lookup"), [run.line("made")]) and "2,000 of 20,000 rows" in words
    assert "optimizer" not in kinds(run)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_pooling_and_convolutions_ask_for_channels_last_until_they_have_it(tmp_path, layout):
    body = f"""
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.MaxPool2d(2)).to(memory_format=torch.{layout})
    images = torch.rand(16, 16, 64, 64).to(memory_format=torch.{layout})
    train(model, lambda step: model(images).sum())
    """
    assert ("layout" in kinds(recorded(tmp_path, body))) == (layout == "contiguous_format")


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    body = """
    model = nn.Sequential(nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 512))  # model
    train(model, lambda step: model(torch.ones(512, 512)).sum())  # call
    """
    return recorded(tmp_path_factory.mktemp("products"), body)


@pytest.mark.parametrize(("bf16", "is_advised"), [("400G", True), ("100G", False)])
@pytest.mark.slow
def test_bfloat16_is_advised_only_on_a_processor_that_is_faster_in_it(products, bf16, is_advised):
    findings = products.profile.summary(peak=f"fp32=60G,bf16={bf16},bandwidth=50G").findings
    assert any('autocast("cpu", torch.bfloat16)' in each["fix"] for each in findings) == is_advised


def test_a_job_that_is_kept_off_its_cores_is_not_held_to_the_peak(products, monkeypatch):
    monkeypatch.setattr(StepBudget, "share_off_the_cpu", lambda _: 0.6)
    gap, *others = products.profile.summary(peak="fp32=100G,bandwidth=30G").headroom
    assert gap["name"] == "Waiting for a free core" and not any(each["efficiency"] for each in others)


def test_where_no_rule_fires_the_largest_gaps_are_listed_with_what_was_not_checked(products, monkeypatch):
    monkeypatch.setattr(StepBudget, "share_off_the_cpu", lambda _: 0)  # whatever else this machine is doing
    summary = products.profile.summary(peak="fp32=100G,bandwidth=30G")
    (dropout,) = [gap for gap in summary.headroom if gap["name"] == "aten::bernoulli_"]
    assert dropout["line"] == products.line("call") and "dropout" in dropout["hint"]
    assert dropout["saving_ns"] == pytest.approx(dropout["time_ns"] * (1 - dropout["efficiency"]), rel=0.01)
    assert sum(gap["share"] for gap in summary.headroom) < 1
    text = " ".join(str(summary).split())
    assert "aten::bernoulli_ takes" in text and "Not checked" in text and "stepscope tune" in text


@pytest.mark.slow
def test_a_teacher_of_the_students_own_class_has_the_line_that_calls_it(tmp_path):
    body = """
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 8))
        def forward(self, x):
            return self.layers(x)  # pays
    teacher, student = Net(512), Net(32)
    def loss_of(step):
        x = torch.randn(256, 64)
        target = teacher(x)  # teacher
        return (student(x) - target).square().sum()
    train(student, loss_of)
    """
    run = recorded(tmp_path, body)
    line, to_change, _ = finding(run, "needless_grad")
    assert (line, to_change) == (run.line("pays"), [run.line("teacher")])


@pytest.mark.slow
def test_an_agent_is_told_to_step_more_environments_and_a_float64_array_has_its_line(tmp_path):
    body = """
    import numpy as np
    class PoleEnv:
        def step(self):
            return sum(np.ones(4) * each for each in range(400))
    env, policy = PoleEnv(), nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 1)).double()
    def loss_of(step):
        with torch.no_grad():
            for _ in range(8):
                policy(torch.from_numpy(env.step())[None])
        seen = torch.from_numpy(np.ones((256, 4)))  # array
        return policy(seen).sum()
    train(policy, loss_of, steps=24)
    """
    run = recorded(tmp_path, body)
    words = finding(run, "python")[2]
    assert "waits for its environment" in words and "less often" not in words
    assert run.line("array") in finding(run, "dtype")[1]


def test_a_new_tensor_in_a_freed_ones_place_is_not_taken_for_it():
    import torch

    from stepscope.capture.torch_internals.values import identity

    # malloc hands the place of each freed tensor to one of the next.
    identities = [identity(torch.empty(size)) for size in range(1, 200)]
    assert len({each[0] for each in identities}) < len(set(identities)) == len(identities)


def test_a_line_whose_work_the_window_missed_is_not_taken_for_python(tmp_path):
    body = """
    model, large = mlp(), torch.ones(2200, 2200)
    def loss_of(step):
        if step == 14: large @ large  # once
        return model(torch.ones(4)).sum()
    train(model, loss_of)
    """
    run = recorded(tmp_path, body)
    summary = run.profile.summary()
    assert [each["kind"] for each in summary.findings if each["line"] == run.line("once")] == []
    assert str(summary).startswith("Caution") and "--window-start 14" in " ".join(str(summary).split())
