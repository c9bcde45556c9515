"""Trains a small model, and leaks memory on purpose: it keeps each step's predictions, with their graphs."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
history = []

for _ in range(60):
    predictions = model(torch.randn(512, 256, device=device))
    history.append(predictions)
    optimizer.zero_grad()
    predictions.square().mean().backward()
    optimizer.step()
