"""What the inspection concludes about values and data flow, in one program whose every line has a known answer."""

import json
import shutil

import pytest

import stepscope
from programs import record
from support import warning_counts

PROGRAM = """
import math, pickle, queue, random
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import torch.nn.functional as F
gc.set_threshold(700, 10**6)  # A collection of both young generations would hide a line's new tensors.

def bank():
    return np.array([[math.sin(row * column) for column in range(32)] for row in range(32)], np.float32)
def noisy_bank():
    return bank() + random.random()
def predictions(rows):
    time.sleep(0.001)
    return (rows @ rows.T).abs().ge(0).long()

class Masked(nn.Module):
    def forward(self, ids, attention_mask=None, token_type_ids=None, padding_mask=None, causal_mask=None):
        return ids

layer, frozen, head, masked = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 64), Masked()
optimizer = torch.optim.SGD([*layer.parameters(), *head.parameters()], lr=0.01)
frozen.requires_grad_(False)
prompts, data, state, kept = torch.randn(32, 32), torch.randn(400, 32), torch.zeros(32, 32), []
parts, shared = data.split(32), np.zeros((32, 32), np.float32)
viewed, adjacency = torch.from_numpy(shared), torch.eye(32).to_sparse()
pool = ThreadPoolExecutor(1)
tiny = torch.full((32, 32), 1e-41)
ids = torch.tensor([[5, 6, 7, 8] + [0] * 12, [9, 8] + [0] * 14])

def train(step):
    x, sequences = torch.randn(32, 32), torch.randn(4, 8, 32)
    pattern = (torch.arange(1024.0) / 7).cos()  # pattern
    causal = x.masked_fill(torch.ones(32, 32).tril() == 0, 0)  # unnamed
    encoded = frozen(prompts)  # frozen
    filters = torch.from_numpy(bank()).square()  # from numpy
    jittered = torch.from_numpy(noisy_bank()).square()  # noisy numpy
    annealed = (torch.arange(1024.0) / (step + 1)).cos()  # hidden number
    drawn = torch.ones(32, 32).bernoulli(0.5)  # random
    sliced = data[step : step + 32].square()  # moving slice
    part = parts[step].square()  # other view
    shared[:] = np.random.rand(32, 32)
    written = viewed.square()  # written by numpy
    learnt = layer(prompts)  # trained
    by_chance = predictions(x)  # equal by chance
    state.add_(1)
    carried = state.square()  # state
    small = tiny * 2  # denormal

    dropped = head(sequences).relu()  # dropped
    last = head(sequences).float().log_softmax(-1)[:, -1]  # last position
    shifted = head(sequences)[:, :-1]  # shifted
    first, second = head(sequences).chunk(2)  # shared out
    picked = head(x).log_softmax(-1)[torch.arange(32), torch.zeros(32).long()]  # one column each
    labels = torch.arange(32).where(torch.arange(32) % 8 == 0, -100)
    labelled = F.cross_entropy(head(x), labels)  # labels
    kept.append(x.exp())  # kept
    x.sin().numpy()  # to numpy
    index = x.argmax(1)  # index
    hook_mask = x.sign()  # read by a hook
    learnt.register_hook(lambda gradient: gradient * hook_mask)
    results = pattern, causal, encoded, filters, jittered, annealed, drawn, sliced, part, written, by_chance, carried
    results += learnt, small, last, shifted, first, second, picked, labelled, data[index]
    sum(each.sum() for each in results).backward()
    optimizer.step()
    del dropped, results, last, shifted, first, second, picked, labelled

    pickle.dumps(saved := head(x).detach()); saved[0].sum().item()  # pickled
    del saved
    (waiting := queue.Queue()).put(x.cos()); waiting.get()  # queued
    pool.submit(torch.sum, x.cosh()).result()  # other thread
    hidden = head(x).detach()  # all rows in turn
    for rows in torch.arange(32).split(2): hidden[rows].sum().item()
    del hidden
    torch.ones(8 + step).cumsum(0).sum().item()  # growing size
    (x.tan().to_sparse() @ x).sum().item()  # sparse
    chain = x
    for _ in range(4): chain = frozen(chain)  # chain
    for row in x.split(8): frozen(row).sum().item()  # items

    masked(ids)
    masked(ids[:, :12].flip(1), attention_mask=(ids[:, :12] > 0).long().flip(1))
    masked(torch.zeros(1), padding_mask=torch.arange(20) >= torch.tensor([[10], [5], [3]]))
    masked(torch.arange(1, 25).view(1, 24) ** 2, token_type_ids=(torch.arange(24) > 3).long()[None])
    masked(torch.zeros(1), causal_mask=torch.ones(9, 9).tril().bool())
    masked((torch.rand(2, 30, 3) + 1) * (torch.arange(30)[:, None] < torch.tensor([12, 8])[:, None, None]))
    masked(F.pad(torch.rand(2, 10, 3) + 1, (0, 0, 0, 26)))
    masked((torch.arange(80).view(2, 40) % 9 == 0).float())

for step in range(12):
    train(step)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("inspection"), PROGRAM)


def operator(run, marker, name, column):
    query = f"SELECT {column} FROM inspected_operators WHERE line = {run.line(marker)} AND name = 'aten::{name}'"
    return [value for (value,) in run.sql(query)]


def test_it_follows_the_window_of_operators_for_two_steps(run):
    # A memory window that had to wait comes between.
    assert run.sql("SELECT DISTINCT step FROM padding ORDER BY 1") in ([(8,), (9,)], [(9,), (10,)])
    assert run.sql("SELECT steps, has_one_batch FROM inspections") == [(2, False)]
    assert run.sql("SELECT DISTINCT step FROM events WHERE kind = 'operator' ORDER BY 1") == [(5,), (6,), (7,)]


@pytest.mark.parametrize(
    ("marker", "name", "expected"),
    [
        ("pattern", "cos", True),
        ("unnamed", "tril", True),
        ("unnamed", "masked_fill", False),
        ("frozen", "linear", True),
        ("from numpy", "square", True),
        ("noisy numpy", "square", False),
        ("hidden number", "cos", False),
        ("random", "bernoulli", False),
        ("moving slice", "square", False),
        ("other view", "square", False),
        ("written by numpy", "square", False),
        ("trained", "linear", False),
        ("state", "square", False),
        ("growing size", "cumsum", False),
    ],
)
def test_a_result_is_unchanging_only_if_its_inputs_and_its_values_are(run, marker, name, expected):
    assert operator(run, marker, name, "is_unchanging") == [expected]


def test_a_function_is_unchanging_only_if_all_that_it_does_is(run):
    calls = dict(run.sql("SELECT callee, bool_or(is_unchanging) FROM inspected_calls GROUP BY 1"))
    assert (calls["bank"], calls["noisy_bank"], calls["predictions"]) == (True, False, False)


@pytest.mark.parametrize(
    ("marker", "name", "expected"),
    [
        ("dropped", "linear", 0),
        ("last position", "linear", 1 / 8),
        ("shifted", "linear", 7 / 8),
        ("labels", "linear", 4 / 32),
        ("shared out", "linear", 1),
        ("one column each", "linear", 1),
        ("kept", "exp", 1),
        ("to numpy", "sin", 1),
        ("index", "argmax", 1),
        ("read by a hook", "sign", 1),
        ("pickled", "linear", 1),
        ("queued", "cos", 1),
        ("other thread", "cosh", 1),
        ("all rows in turn", "linear", 1),
        ("sparse", "tan", 1),
    ],
)
def test_the_share_of_a_result_that_is_read(run, marker, name, expected):
    assert operator(run, marker, name, "share_read") == [expected]


def test_a_chain_is_told_from_separate_items(run):
    assert operator(run, "chain", "linear", "is_chained")[:3] == [True] * 3
    assert operator(run, "items", "linear", "is_chained")[:3] == [False] * 3


def test_denormals_are_counted(run):
    assert operator(run, "denormal", "mul", "denormal_share") == [1]
    assert operator(run, "pattern", "cos", "denormal_share") == [0]


def test_padding_is_counted_in_ids_masks_and_numbers_but_not_in_what_only_looks_like_it(run):
    rows = run.sql('SELECT length, sequences, "real", longest, are_tokens FROM padding WHERE step = 9 ORDER BY 1')
    assert rows == [
        (12, 2, 6, 4, True),
        (16, 2, 6, 4, True),
        (20, 3, 18, 10, True),
        (24, 1, 24, 24, True),
        (30, 2, 20, 12, False),
    ]
    summary = run.profile.summary()
    assert (summary.tokens["per_step"], summary.tokens["useful_per_step"]) == (24 + 32 + 60 + 24, 6 + 6 + 18 + 24)
    assert summary.tokens["useful_per_second"] == pytest.approx(54e9 / summary.step_mean_ns, rel=1e-3)
    assert "useful tokens/s" in " ".join(str(summary).split())


def cut_short(text):
    return text[: len(text) // 2]


def with_an_empty_batch(text):
    return json.dumps(json.loads(text) | {"padding": [[1, [0, 8], 1, 0, 0, 0, True]]})


def with_an_unlisted_shape(text):
    return json.dumps(json.loads(text) | {"shapes": []})


@pytest.mark.parametrize("damage", [cut_short, with_an_unlisted_shape, with_an_empty_batch])
def test_a_damaged_file_is_named_and_costs_only_the_inspection(run, tmp_path, damage):
    folder = shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("tables"))
    (file,) = folder.glob("processes/*/*.inspection.json")
    file.write_text(damage(file.read_text()))
    summary = stepscope.load(folder).summary()
    assert "window_unreadable" in warning_counts(summary) and file.name in str(summary.warnings)
    assert summary.ops and summary.tokens is None and "no steps were inspected" in summary.unchecked[0]


def test_it_can_be_switched_off(tmp_path):
    run = record(tmp_path, "model = mlp()\nfor x, in batches(11): model(x).sum().backward()", "--no-inspect")
    assert run.sql("SELECT count(*) FILTER (inspects), count(*) > 0 FROM windows") == [(0, True)]
