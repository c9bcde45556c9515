"""Train a churn model, and follow its ranking quality as it learns."""

import torch
from stopwatch import FIXED, tick
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
scores, labels = [], []
for _ in range(80):
    features = torch.randn(2048, 64)
    churned = (features[:, 0] > 0).float()
    score = model(features).squeeze(1)
    nn.functional.binary_cross_entropy_with_logits(score, churned).backward()
    optimizer.step()
    optimizer.zero_grad()
    scores.append(score.detach())
    labels.append(churned)
    recent = slice(-1 if FIXED else 0, None)
    ranks = torch.cat(scores[recent]).argsort().argsort()  # planted: growth
    quality = (ranks * torch.cat(labels[recent])).mean().item()  # planted: growth
    tick()
