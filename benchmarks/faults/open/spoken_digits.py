"""Classify spoken digits from a constant-Q spectrogram."""

import functools
import math

import torch
from stopwatch import FIXED, tick
from torch import nn


def filter_bank(bins=192, width=2048):
    frequencies = 40 * 2 ** (torch.arange(bins) / 28) / 16_000
    phases = 2 * math.pi * torch.outer(frequencies, torch.arange(width))  # planted: unchanging
    waves = torch.polar(torch.hann_window(width).expand(bins, -1), phases)  # planted: unchanging
    return torch.fft.ifft(torch.fft.fft(waves) / width).real.T.contiguous()  # planted: unchanging


if FIXED:
    filter_bank = functools.cache(filter_bank)

torch.set_num_threads(1)
model = nn.Sequential(nn.Flatten(), nn.Linear(192 * 5, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for _ in range(120):
    frames = torch.randn(32, 4096).unfold(1, 2048, 512)
    spectrum = (frames @ filter_bank()).abs().log1p()  # planted: unchanging
    nn.functional.cross_entropy(model(spectrum), torch.randint(10, (32,))).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
