"""Trains a model that Inductor compiles for static shapes, on batches whose length changes every twenty steps."""

import torch
from stopwatch import FIXED, tick
from torch import nn

torch.manual_seed(0)
torch.compiler.config.force_disable_caches = True  # or only the first run would compile
layers = nn.Embedding(1000, 128), nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 1000)
model = torch.compile(nn.Sequential(*layers), dynamic=FIXED)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(80):
    tokens = torch.randint(1000, (16, 64 - 4 * (step // 20)))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())  # planted: recompile
    loss.backward()  # planted: recompile
    optimizer.step()
    optimizer.zero_grad()
    tick()
