"""Clone a player's behaviour from recorded frames."""

import random

import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn

torch.set_num_threads(1)
recorded = [(np.random.rand(1024).astype(np.float32), random.randrange(6)) for _ in range(4000)]
policy = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 6))
optimizer = torch.optim.Adam(policy.parameters(), fused=True)
for _ in range(80):
    frames, actions = zip(*random.sample(recorded, 192), strict=True)
    seen = torch.from_numpy(np.stack(frames)) if FIXED else torch.tensor(frames)  # planted: tensor_from_list
    nn.functional.cross_entropy(policy(seen), torch.tensor(actions)).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
