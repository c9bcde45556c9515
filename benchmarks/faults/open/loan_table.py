"""Predict defaults from a table of loans."""

import numpy as np
import pandas as pd
import torch
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Loans(Dataset):
    def __init__(self, frame):
        self.frame, self.rows = frame, frame.to_numpy(np.float32)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if FIXED:
            return self.rows[index, 1:], self.rows[index, 0]
        row = self.frame.iloc[index]  # planted: pandas_rows
        return row.iloc[1:].to_numpy(np.float32, copy=True), np.float32(row["default"])  # planted: pandas_rows


torch.set_num_threads(1)
frame = pd.DataFrame(np.random.rand(15_000, 30)).assign(default=1)
model = nn.Sequential(nn.Linear(30, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for features, default in DataLoader(Loans(frame), batch_size=256, shuffle=True):
    nn.functional.binary_cross_entropy_with_logits(model(features)[:, 0], default).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
