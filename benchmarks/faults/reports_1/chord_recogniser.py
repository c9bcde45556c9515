"""Trains a chord classifier on constant-Q spectra of short, noisy guitar clips.

https://github.com/pytorch/audio/pull/1499
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import signal
from stopwatch import FIXED, tick
from torch import nn

RATE = 11025
WINDOW = 4096
SAMPLES = 8192
BINS = 216
BATCH_SIZE = 24
STEPS = 48


def constant_q_kernels(rate, bins, per_octave=36, lowest=65.4):
    quality = 1 / (2 ** (1 / per_octave) - 1)
    centres = lowest * 2 ** (np.arange(bins) / per_octave)
    kernels = np.zeros((bins, WINDOW), np.complex64)  # planted: rebuilt_constant
    for row, centre in enumerate(centres):  # planted: rebuilt_constant
        size = min(WINDOW, int(quality * rate / centre))
        start = (WINDOW - size) // 2
        taper = signal.get_window("blackmanharris", size) / size  # planted: rebuilt_constant
        wave = np.exp(2j * np.pi * centre / rate * np.arange(size))  # planted: rebuilt_constant
        kernels[row, start : start + size] = taper * wave  # planted: rebuilt_constant
    return torch.from_numpy(np.concatenate([kernels.real, kernels.imag]))  # planted: rebuilt_constant


class ConstantQ(nn.Module):
    def __init__(self, rate, bins, hop=512):
        super().__init__()
        self.rate, self.bins, self.hop = rate, bins, hop
        if FIXED:
            self.register_buffer("kernels", constant_q_kernels(rate, bins), persistent=False)

    def forward(self, audio):
        kernels = self.kernels if FIXED else constant_q_kernels(self.rate, self.bins)  # planted: rebuilt_constant
        frames = audio.unfold(1, WINDOW, self.hop).contiguous()
        real, imaginary = F.linear(frames, kernels).chunk(2, dim=-1)
        return torch.log1p(50 * torch.hypot(real, imaginary))


class ChordNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectrum = ConstantQ(RATE, BINS)
        self.frames = nn.Sequential(nn.Linear(BINS, 384), nn.GELU(), nn.Linear(384, 384), nn.GELU())
        self.chord = nn.Linear(384, 24)

    def forward(self, audio):
        return self.chord(self.frames(self.spectrum(audio)).mean(1))


def strum(clock):
    chords = torch.randint(24, (BATCH_SIZE,))
    root, minor = chords % 12, chords // 12
    notes = torch.stack([root, root + 4 - minor, root + 7], dim=1) + 12 * torch.randint(3, (BATCH_SIZE, 3))
    pitch = 130.8 * 2 ** (notes / 12)
    audio = torch.sin(2 * torch.pi * pitch[..., None] * clock).mean(1)
    return audio + 0.2 * torch.randn_like(audio), chords


def main():
    torch.set_num_threads(1)
    torch.manual_seed(5)
    clock = torch.arange(SAMPLES) / RATE
    model = ChordNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for step in range(STEPS):
        audio, chords = strum(clock)
        loss = F.cross_entropy(model(audio), chords)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 16 == 15:
            print(f"step {step + 1}: loss {loss.item():.3f}")
        tick()


if __name__ == "__main__":
    main()
