"""The program behind a stored run: two ranks with a loader worker, a straggler, a stall, a trigger and a leak."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stepscope

STEPS, STALLED_STEP, TRIGGERING_STEP = 80, 16, 20


class Samples(Dataset):
    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        return torch.full((8,), index / len(self))


@stepscope.formula("aten::sort")
def sort(values, *_):
    return stepscope.Cost(flops=1000, bytes=2000)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for step, batch in enumerate(DataLoader(Samples(), batch_size=4, num_workers=1)):
    if (step, rank) == (TRIGGERING_STEP, 0):
        run = os.environ["STEPSCOPE_RUN_FOLDER"]
        subprocess.Popen([sys.executable, "-m", "stepscope", "trigger", run, "--steps", "1"])
    with stepscope.annotate("loss", batch):
        loss = model(batch).sort().values.sum()
    time.sleep(0.06 if rank == 1 else 0.02)  # late
    if (step, rank) == (STALLED_STEP, 1):
        time.sleep(0.6)  # stall
    loss.backward()
    optimizer.step()
    kept.append(torch.ones(1 << 18))
    stepscope.counter("step", step)
stepscope.mark("done")
dist.destroy_process_group()
