"""Trains an autoencoder on windows of wind-turbine vibration readings.

https://github.com/PeterL1n/RobustVideoMatting/issues/149
"""

import itertools

import numpy as np
import torch
from scipy import signal
from sklearn.preprocessing import RobustScaler
from stopwatch import FIXED, tick
from torch import nn

SENSORS = 6
WINDOW = 64
BATCH_SIZE = 320
STEPS = 56


def load_readings(count=40_000):
    rng = np.random.default_rng(19)
    rotation = np.sin(np.arange(count)[:, None] * rng.uniform(0.05, 0.4, SENSORS))
    rumble = signal.lfilter([0.3], [1, -0.8], rng.standard_normal((count, SENSORS)), axis=0)
    return RobustScaler().fit_transform(rotation + rumble)


def dense(sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers[:-1])


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [SENSORS * WINDOW, 768, 384, 32]
        self.encoder = dense(sizes)
        self.decoder = dense(sizes[::-1])

    def forward(self, windows):
        return self.decoder(self.encoder(windows))  # planted: wrong_dtype


def fit(readings):
    series = torch.from_numpy(readings.astype(np.float32) if FIXED else readings)  # planted: wrong_dtype
    model = Autoencoder().to(series.dtype)  # planted: wrong_dtype
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    windows = series.unfold(0, WINDOW, 1)
    history = []
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))].flatten(1)
        loss = nn.functional.mse_loss(model(batch), batch)  # planted: wrong_dtype
        optimizer.zero_grad()
        loss.backward()  # planted: wrong_dtype
        optimizer.step()
        history.append(loss.item())
        tick()
    return history


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(19)
    history = fit(load_readings())
    print(f"reconstruction error went from {history[0]:.3f} to {history[-1]:.3f}")
