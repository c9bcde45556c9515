"""A keyword-spotting CNN whose dataset builds the mel filter bank again for every clip."""

import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
torch.set_num_threads(1)


def mel_filters(bands=64, bins=257, rate=16000):
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + rate / 1400), bands + 2) / 2595) - 1)
    hertz = np.linspace(0, rate / 2, bins)
    filters = np.zeros((bands, bins), np.float32)
    for band in range(bands):  # planted: unchanging
        low, middle, high = edges[band : band + 3]  # planted: unchanging
        rising = (hertz - low) / (middle - low)  # planted: unchanging
        falling = (high - hertz) / (high - middle)  # planted: unchanging
        filters[band] = np.clip(np.minimum(rising, falling), 0, None)  # planted: unchanging
    return torch.from_numpy(filters)


class Clips(Dataset):
    def __init__(self, count):
        self.spectra = torch.rand(256, 257, 32)
        self.labels = torch.randint(12, (count,))
        self.filters = mel_filters() if FIXED else None

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        filters = self.filters if FIXED else mel_filters()
        return (filters @ self.spectra[index % 256]).log1p()[None], self.labels[index]


model = nn.Sequential(
    nn.Conv2d(1, 32, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Conv2d(64, 64, 3, padding=1),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 12),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for features, labels in DataLoader(Clips(48 * 70), batch_size=48, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(features), labels).backward()
    optimizer.step()
    tick()
