"""Trains a recurrent forecaster that feeds on its own predictions to estimate a week of sales for each store."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from stopwatch import tick
from torch import nn

STORES = 300
HISTORY = 28
HORIZON = 7
PAST = [f"lag_{day}" for day in range(HISTORY, 0, -1)]
FUTURE = [f"lead_{day}" for day in range(1, HORIZON + 1)]
BATCH_SIZE = 224
STEPS = 54


def load_sales(count):
    rng = np.random.default_rng(25)
    stores = rng.integers(STORES, size=count)
    days = rng.integers(7, size=(count, 1)) + np.arange(HISTORY + HORIZON)
    rate = rng.uniform(3, 40, STORES)[stores, None] * (1 + 0.4 * np.sin(2 * np.pi * days / 7))
    frame = pd.DataFrame(np.log1p(rng.poisson(rate)).astype(np.float32) - 2.5, columns=PAST + FUTURE)
    return frame.assign(store=stores)


class Forecaster(nn.Module):
    def __init__(self, width=320):
        super().__init__()
        self.store = nn.Embedding(STORES, 16)
        self.encoder = nn.Sequential(nn.Linear(HISTORY + 16, 512), nn.GELU(), nn.Linear(512, width), nn.Tanh())
        self.cell = nn.GRUCell(1, width)
        self.sales = nn.Linear(width, 1)

    def forward(self, past, stores):
        state = self.encoder(torch.cat([past, self.store(stores)], dim=1))
        latest, week = past[:, -1:], []
        for _ in range(HORIZON):
            state = self.cell(latest, state)
            latest = self.sales(state)
            week.append(latest)
        return torch.cat(week, dim=1)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(25)
    frame = load_sales(STEPS * BATCH_SIZE).sample(frac=1, random_state=25)
    model = Forecaster()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    log = []
    for start in range(0, len(frame), BATCH_SIZE):
        rows = frame.iloc[start : start + BATCH_SIZE]
        past, future, stores = (torch.tensor(rows[columns].to_numpy()) for columns in (PAST, FUTURE, "store"))
        loss = F.huber_loss(model(past, stores), future)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        log.append({"loss": loss.item(), "norm": norm.item()})
        tick()
    print(pd.DataFrame(log).tail(10).mean().round(4).to_dict())


if __name__ == "__main__":
    main()
