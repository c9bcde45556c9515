"""Trains an N-BEATS forecaster of hourly electricity load and keeps the weights of its best epoch."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import mean_absolute_error
from stopwatch import tick
from torch import nn


@dataclass
class Params:
    lookback: int = 168
    horizon: int = 24
    width: int = 512
    stacks: int = 3
    batch_size: int = 512
    epochs: int = 4
    steps_per_epoch: int = 16


def read_meter(hours):
    rng = np.random.default_rng(25)
    frame = pd.DataFrame({"time": pd.date_range("2021-01-01", periods=hours, freq="h")})
    daily = np.sin(frame["time"].dt.hour / 24 * 2 * np.pi)
    frame["load"] = 50 + 12 * daily - 8 * (frame["time"].dt.day_of_week > 4) + rng.normal(0, 2, hours)
    return frame


def make_windows(series, params):
    return torch.from_numpy(series.to_numpy(dtype=np.float32)).unfold(0, params.lookback + params.horizon, 1)


class NBeats(nn.Module):
    def __init__(self, params):
        super().__init__()
        width, count = params.width, params.stacks
        self.trunks = nn.ModuleList(
            nn.Sequential(nn.Linear(params.lookback, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
            for _ in range(count)
        )
        self.forecasts = nn.ModuleList(nn.Linear(width, params.horizon) for _ in range(count))
        self.backcasts = nn.ModuleList(nn.Linear(width, params.lookback) for _ in range(count - 1))

    def forward(self, residual):
        forecast = 0
        for i, trunk in enumerate(self.trunks):
            hidden = trunk(residual)
            forecast = forecast + self.forecasts[i](hidden)
            if i < len(self.backcasts):
                residual = residual - self.backcasts[i](hidden)
        return forecast


def fit(model, train, valid, params):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    log = pd.DataFrame(columns=["train_mae", "valid_mae"], dtype=float)
    sizes = [params.lookback, params.horizon]
    for epoch in range(params.epochs):
        for _ in range(params.steps_per_epoch):
            past, future = train[torch.randint(len(train), (params.batch_size,))].split(sizes, 1)
            loss = nn.functional.l1_loss(model(past), future)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tick()
        with torch.no_grad():
            past, future = valid.split(sizes, 1)
            log.loc[epoch] = loss.item(), mean_absolute_error(future.numpy(), model(past).numpy())
        if log["valid_mae"].idxmin() == epoch:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return log


def main():
    torch.set_num_threads(1)
    torch.manual_seed(25)
    params = Params()
    load = read_meter(26_000)["load"]
    load = (load - load.iloc[:24_000].mean()) / load.iloc[:24_000].std()
    train, valid = make_windows(load.iloc[:24_000], params), make_windows(load.iloc[24_000:], params)[::12]
    print(fit(NBeats(params), train, valid, params))


if __name__ == "__main__":
    main()
