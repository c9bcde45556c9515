"""Train a small convolutional keyword spotter on log-mel spectrograms."""

import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset

RATE, N_FFT, N_MELS, WORDS = 16000, 256, 32, 12


def mel_filters():
    top = 2595 * np.log10(1 + RATE / 2 / 700)
    edges = 700 * (10 ** (np.linspace(0, top, N_MELS + 2) / 2595) - 1)
    freqs = np.linspace(0, RATE / 2, N_FFT // 2 + 1)
    bank = np.zeros((N_MELS, len(freqs)), dtype=np.float32)
    for band in range(N_MELS):  # planted: unchanging
        low, mid, high = edges[band : band + 3].tolist()  # planted: unchanging
        for k, f in enumerate(freqs.tolist()):  # planted: unchanging
            bank[band, k] = max(0.0, min((f - low) / (mid - low), (high - f) / (high - mid)))  # planted: unchanging
    return torch.from_numpy(bank)


class Utterances(Dataset):
    def __init__(self, count):
        self.waves = torch.randn(count, RATE // 2)
        self.words = torch.randint(WORDS, (count,))
        self.window = torch.hann_window(N_FFT)
        self.filters = mel_filters() if FIXED else None

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        spectrum = torch.stft(self.waves[index], N_FFT, N_FFT // 2, window=self.window, return_complex=True)
        filters = self.filters if FIXED else mel_filters()
        return (filters @ spectrum.abs()).log1p().unsqueeze(0), self.words[index]


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(Utterances(360), batch_size=12, shuffle=True)
    model = nn.Sequential(
        block(1, 32, 2),
        block(32, 64, 1),
        block(64, 96, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(96, WORDS),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(2):
        for features, words in loader:
            loss = nn.functional.cross_entropy(model(features), words)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tick()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
