"""Trains on the CPU under torchrun. Rank 1 reads from a slow disk, and with --hang only rank 0 calls a barrier."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def load(rank):
    time.sleep(0.03 if rank == 1 else 0)
    return torch.randn(64, 256)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(60):
    loss = model(load(rank)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if "--hang" in sys.argv and step == 40 and rank == 0:
        dist.barrier()

dist.destroy_process_group()
