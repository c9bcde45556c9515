"""Two ranks accumulate four batches a step under DistributedDataParallel, and reduce the gradients of each."""

import contextlib
import tempfile

import torch
import torch.distributed as dist
from stopwatch import FIXED, tick
from torch import nn


def train(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layers = nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = torch.utils.data.TensorDataset(torch.randn(160 * 32, 512), torch.randint(10, (160 * 32,)))
    for number, (features, labels) in enumerate(torch.utils.data.DataLoader(samples, 32), 1):
        with model.no_sync() if FIXED and number % 4 else contextlib.nullcontext():
            nn.functional.cross_entropy(model(features), labels).backward()  # planted: communication
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                tick()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), nprocs=2)
