"""Factorise a table of listeners' ratings."""

import torch
from stopwatch import FIXED, tick
from torch import nn

LISTENERS, SONGS = 40_000, 20_000

torch.set_num_threads(1)
listeners = nn.Embedding(LISTENERS, 64, sparse=FIXED)  # planted: dense_grad
songs = nn.Embedding(SONGS, 64, sparse=FIXED)  # planted: dense_grad
optimizer = (torch.optim.SparseAdam if FIXED else torch.optim.Adam)([listeners.weight, songs.weight])
for _ in range(60):
    who, what = torch.randint(LISTENERS, (2048,)), torch.randint(SONGS, (2048,))
    predicted = (listeners(who) * songs(what)).sum(1)  # planted: dense_grad
    nn.functional.mse_loss(predicted, torch.rand(2048)).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
