"""Real two-rank jobs on gloo, over loopback."""

import os
import socket
import sys

import support
from programs import Recorded, write

LATE_MS = 30

# `late` says where rank 1 sleeps. All ranks sleep in forward too, so that a busy machine changes little.
JOB = f"""
import torch.distributed as dist

def lag(where, late):
    if where == late and dist.get_rank() == 1:
        time.sleep({LATE_MS / 1000})  # lag

class Samples(torch.utils.data.Dataset):
    def __init__(self, steps, late):
        self.steps, self.late = steps, late
    def __len__(self):
        return self.steps
    def __getitem__(self, index):
        if self.late == "input":
            lag("input", self.late)
        return torch.ones(64)

class Net(nn.Module):
    def __init__(self, late, width):
        super().__init__()
        self.late, self.first, self.second = late, nn.Linear(64, width), nn.Linear(width, width)
    def forward(self, batch):
        hidden = self.first(batch)
        time.sleep(0.03)
        lag("forward", self.late)
        hidden.register_hook(lambda _: lag("backward", self.late))
        return self.second(hidden)

def train(wrapper="ddp", late="", steps=26, width=64, accumulate=1, workers=0, after_step=lambda step: None):
    model = Net(late, width)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model.first, model.second, model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step, batch in enumerate(DataLoader(Samples(steps, late), num_workers=workers)):
        for _ in range(accumulate):
            model(batch).sum().backward()  # passes
        optimizer.step()
        optimizer.zero_grad()
        lag("other", late)
        after_step(step)
    dist.destroy_process_group()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def environment(**more):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | more


def under_torchrun(folder, body, *flags):
    script = write(folder, JOB + 'dist.init_process_group("gloo")\n' + body)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    command = [*launcher, "--master-port", free_port(), script]
    return Recorded(
        script,
        folder / "run",
        support.stepscope("run", "-o", folder / "run", *flags, "--", *command, env=environment()),
    )


def spawning(folder, call):
    main = f"""
def main(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    {call}

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
    return write(folder, JOB + main)
