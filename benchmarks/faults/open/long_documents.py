"""Scores long documents with a narrow network, whose normalisation and activation are written out term by term."""

import torch
from stopwatch import FIXED, tick
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, hidden):
        normal = self.scale * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6))  # planted: unfused
        wide = self.up(normal)
        wide = 0.5 * wide * (1 + torch.tanh(0.7978845608 * (wide + 0.044715 * wide.pow(3))))  # planted: unfused
        return hidden + self.down(wide)


model = nn.Sequential(Block(), Block())
model = torch.compile(model) if FIXED else model
documents = torch.randn(8, 2048, 64)
with torch.inference_mode():
    for _ in range(50):
        model(documents)
        tick()
