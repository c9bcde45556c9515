"""A batch's size is the right one or unknown, whatever holds the batch."""

from collections import UserDict

import pytest
import torch
from torch import nn, ones
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import batches

UNKNOWN = -1
IMAGES = [ones(3, 8, 8 + at) for at in range(16)]
TARGETS = [{"boxes": ones(5, 4)}] * 16
TOKENS = ones(4, 100, dtype=torch.long)


@pytest.fixture(autouse=True)
def no_model_seen(monkeypatch):
    for name in ("_examined", "_time_first"):
        monkeypatch.setattr(batches, name, WeakObjects())


def holding(layer):
    return nn.ModuleDict({"inner": nn.Sequential(layer)})


PLAIN = nn.Identity()
CALLS = {
    "a tensor": (PLAIN, ones(4, 100, 8), 4),
    "a scalar": (PLAIN, ones(()), UNKNOWN),
    "a list of images": (PLAIN, IMAGES, 16),
    "a list of one image": (PLAIN, IMAGES[:1], 1),
    "images and targets": (PLAIN, (tuple(IMAGES), tuple(TARGETS)), 16),
    "images and masks": (PLAIN, (IMAGES, [ones(1, 8, 8)] * 16), 16),
    "two views of each image": (PLAIN, (IMAGES, IMAGES), 16),
    "a list of pairs": (PLAIN, [(image, 1) for image in IMAGES], 16),
    "a list of dicts": (PLAIN, [{"name": "a", "image": image} for image in IMAGES], 16),
    "a dict": (PLAIN, {"names": ["a"] * 4, "input_ids": TOKENS}, 4),
    "a tokenizer's batch": (PLAIN, UserDict(input_ids=TOKENS), 4),
    "tokens and the next ones": (PLAIN, (TOKENS, TOKENS), 4),
    "a compiled function's arguments": (print, ((ones(4, 8), ones(4)), {}), 4),
    "samples or time steps": (PLAIN, [ones(7, 8)] * 16, UNKNOWN),
    "two lengths first": (PLAIN, (ones(90, 4), ones(70, 4)), UNKNOWN),
    "packed": (nn.LSTM(8, 8), pack_sequence([ones(9, 8)] * 4, enforce_sorted=False), 4),
    "packed in order": (nn.LSTM(8, 8), pack_sequence([ones(9, 8)] * 4), UNKNOWN),
    "an LSTM": (nn.LSTM(8, 8), ones(100, 4, 8), 4),
    "an LSTM with the batch first": (nn.LSTM(8, 8, batch_first=True), ones(4, 100, 8), 4),
    "a GRU with no batch": (nn.GRU(8, 8), ones(100, 8), 1),
    "a Transformer's layer": (nn.TransformerEncoderLayer(8, 2, 8), ones(100, 4, 8), 4),
    "a model around an LSTM": (holding(nn.LSTM(8, 8)), TOKENS.T, UNKNOWN),
    "a model around a cell": (holding(nn.GRUCell(8, 8)), ones(100, 4, 8), UNKNOWN),
    "a model of images around attention": (holding(nn.MultiheadAttention(8, 2)), ones(4, 3, 8, 8), 4),
    "a model with the batch first": (holding(nn.LSTM(8, 8, batch_first=True)), TOKENS, 4),
}


@pytest.mark.parametrize(("model", "given", "size"), CALLS.values(), ids=CALLS)
def test_a_models_input(model, given, size):
    assert batches.given_batch_size((model, given), {}, False) == size
    assert batches.given_batch_size((model,), {"flag": True, "input": given}, False) == size


def fetched(loader):
    iterator, batch_first = iter(loader), set()
    return [batches.fetched_batch_size(iterator, batch, batch_first) for batch in iterator]


GROUPS = [range(10), range(10, 16)]
PAIRS = list(zip(IMAGES, TARGETS, strict=True))
LOADERS = {
    "a short last batch": (DataLoader(ones(16, 3, 8), 10), [10, 6]),
    "a batch sampler": (DataLoader(ones(16, 3, 8), batch_sampler=GROUPS), [10, 6]),
    "lists of images": (DataLoader(IMAGES, batch_sampler=GROUPS, collate_fn=list), [10, 6]),
    "columns": (
        DataLoader(PAIRS, batch_sampler=GROUPS, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True))),
        [10, 6],
    ),
    "time first, declared": (DataLoader(ones(16, 100), 8, collate_fn=pad_sequence), [8, 8]),
    "batches from the dataset": (DataLoader([(TOKENS, TOKENS)], None), [4]),
}


@pytest.mark.parametrize(("loader", "sizes"), LOADERS.values(), ids=LOADERS)
def test_a_loaders_batches(loader, sizes):
    assert fetched(loader) == sizes


def test_a_loader_that_declares_nothing_is_not_trusted_once_a_model_takes_time_first():
    model = holding(nn.LSTM(8, 8))
    batches.given_batch_size((model, TOKENS.T), {}, True)
    assert fetched(DataLoader([TOKENS.T], None)) == [UNKNOWN]


def test_none_of_the_programs_code_runs():
    ran = []

    class Batch(list):
        def __iter__(self):
            ran.append("iter")

    class Sampler(list):
        batch_size = property(lambda self: ran.append("batch_size"))

    assert fetched(DataLoader(ones(4, 8), batch_sampler=Sampler([range(4)]), collate_fn=lambda _: Batch([TOKENS]))) == [
        4
    ]
    assert not ran
