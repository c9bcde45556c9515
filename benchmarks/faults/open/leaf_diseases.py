"""Train a small convolutional network on photographs of leaves."""

import torch
from stopwatch import FIXED, tick
from torch import nn


def stage(inputs, outputs):
    spatial = nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.ReLU(), spatial, nn.ReLU(), nn.MaxPool2d(2))


torch.set_num_threads(1)
model = nn.Sequential(stage(3, 32), stage(32, 64), stage(64, 96), nn.Flatten(), nn.Linear(96 * 36, 8))
if FIXED:
    model.to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(40):
    scores = model(torch.rand(16, 3, 48, 48))  # planted: layout
    nn.functional.cross_entropy(scores, torch.randint(8, (16,))).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
