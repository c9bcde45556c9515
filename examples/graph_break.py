"""Trains a compiled model whose blocks check their results in Python, which breaks the graph on purpose."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, hidden):
        hidden = hidden + self.linear(hidden).tanh()
        if hidden.abs().max() > 1e4:
            hidden = hidden.clamp(-1e4, 1e4)
        return hidden


device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.compile(nn.Sequential(Block(), Block(), Block()).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(300):
    loss = model(torch.randn(128, 64, device=device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
