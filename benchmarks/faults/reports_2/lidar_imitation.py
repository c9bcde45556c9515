"""Clones a wall-avoiding driver from demonstrations of stacked lidar scans.

https://github.com/ericyangyu/PPO-for-Beginners/pull/21
"""

import random
from collections import deque, namedtuple

import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn

Step = namedtuple("Step", ["observation", "action"])

CONFIG = {"beams": 360, "history": 4, "batch_size": 384, "epochs": 4, "steps_per_epoch": 11, "lr": 3e-4}


def expert_action(scan):
    left, ahead, right = scan.reshape(3, -1).mean(1)
    return np.array([np.tanh(left - right), np.tanh(ahead)], dtype=np.float32)


def record_demonstrations(count, rng):
    scan = rng.random(CONFIG["beams"], dtype=np.float32)
    recent = deque([scan] * CONFIG["history"], maxlen=CONFIG["history"])
    steps = []
    for _ in range(count):
        scan = 0.8 * np.roll(scan, 3) + 0.2 * rng.random(CONFIG["beams"], dtype=np.float32)
        recent.append(scan)
        steps.append(Step(np.concatenate(recent), expert_action(scan)))
    return steps


def to_tensor(values):
    if FIXED:
        return torch.from_numpy(np.stack(values))
    return torch.tensor(values, dtype=torch.float32)  # planted: tensor_from_list


def make_batch(steps):
    observations = to_tensor([step.observation for step in steps])  # planted: tensor_from_list
    actions = to_tensor([step.action for step in steps])  # planted: tensor_from_list
    return observations, actions


class GaussianPolicy(nn.Module):
    def __init__(self, obs_dim, act_dim=2):
        super().__init__()
        self.mean = nn.Sequential(
            nn.Linear(obs_dim, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, act_dim)
        )
        self.log_std = nn.Parameter(torch.zeros(act_dim))

    def forward(self, observations):
        return torch.distributions.Normal(self.mean(observations), self.log_std.exp())


def update(policy, optimizer, demonstrations):
    observations, actions = make_batch(random.sample(demonstrations, CONFIG["batch_size"]))
    loss = -policy(observations).log_prob(actions).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(13)
    random.seed(13)
    rng = np.random.default_rng(13)
    demonstrations = record_demonstrations(5000, rng)
    val_observations, val_actions = make_batch(record_demonstrations(200, rng))
    policy = GaussianPolicy(CONFIG["beams"] * CONFIG["history"])
    optimizer = torch.optim.Adam(policy.parameters(), lr=CONFIG["lr"], fused=True)
    for epoch in range(CONFIG["epochs"]):
        for _ in range(CONFIG["steps_per_epoch"]):
            nll = update(policy, optimizer, demonstrations)
            tick()
        with torch.no_grad():
            error = (policy.mean(val_observations) - val_actions).abs().mean()
        print(f"epoch {epoch} nll {nll:.3f} validation error {error:.4f}")


if __name__ == "__main__":
    main()
