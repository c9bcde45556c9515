"""Trains a multi-label classifier that assigns functions to genes from their expression profiles.

https://github.com/diningphil/PyDGN/issues/36
"""

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from stopwatch import FIXED, tick
from torch import nn

TISSUES = 200
FUNCTIONS = 20
BATCH_SIZE = 512
STEPS = 48
REPORT_EVERY = 16

torch.set_num_threads(1)
torch.manual_seed(18)

profiles = torch.randn(12_000, TISSUES)
pathways = torch.randn(TISSUES, FUNCTIONS) / TISSUES**0.5
annotations = (profiles @ pathways + 0.7 * torch.randn(len(profiles), FUNCTIONS) > 1).float()

model = nn.Sequential(
    nn.Linear(TISSUES, 640),
    nn.LayerNorm(640),
    nn.GELU(),
    nn.Linear(640, 640),
    nn.LayerNorm(640),
    nn.GELU(),
    nn.Linear(640, FUNCTIONS),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05, fused=True)
criterion = nn.BCEWithLogitsLoss()


def measure(logits, labels):
    scores, truth = logits.detach().sigmoid().numpy(), labels.numpy().astype(np.int8)
    return {
        "auroc": roc_auc_score(truth, scores, average="macro"),  # planted: frequent_metrics
        "auprc": average_precision_score(truth, scores, average="macro"),  # planted: frequent_metrics
    }


for step in range(1, STEPS + 1):
    genes = torch.randint(len(profiles), (BATCH_SIZE,))
    labels = annotations[genes]
    logits = model(profiles[genes])
    loss = criterion(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    reporting = step % REPORT_EVERY == 0
    if reporting or not FIXED:
        metrics = measure(logits, labels)  # planted: frequent_metrics
    if reporting:
        print(f"step {step}: loss {loss.item():.3f}", *(f"{name} {value:.3f}" for name, value in metrics.items()))
    tick()
