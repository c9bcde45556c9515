"""Measures the area that nuclei cover in microscope fields with a light U-Net.

https://github.com/instanseg/instanseg/pull/144
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

SIZE = 128
BATCH_SIZE = 6
STEPS = 52


def separable(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, widths=(16, 24, 32, 64)):
        super().__init__()
        self.down = nn.ModuleList(separable(a, b) for a, b in zip((3, *widths), widths, strict=False))
        rising = widths[::-1]
        self.up = nn.ModuleList(separable(a + b, b) for a, b in itertools.pairwise(rising))
        self.out = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))  # planted: memory_format
            x = F.max_pool2d(skips[-1], 2)  # planted: memory_format
        x = self.down[-1](x)  # planted: memory_format
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))  # planted: memory_format
        return self.out(x)


def scan_plate():
    rng = np.random.default_rng(10)
    for well in range(STEPS):
        yield f"{'ABCDEFGH'[well % 8]}{well // 8 + 1}", rng.integers(0, 4096, (BATCH_SIZE, 3, SIZE, SIZE), np.int16)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(10)
    model = UNet().eval()  # planted: memory_format
    if FIXED:
        model = model.to(memory_format=torch.channels_last)
    coverage = {}
    with torch.inference_mode():
        for well, fields in scan_plate():
            pixels = torch.from_numpy(fields).float() / 4095  # planted: memory_format
            if FIXED:
                pixels = pixels.contiguous(memory_format=torch.channels_last)
            logits = model(pixels)  # planted: memory_format
            coverage[well] = logits.sigmoid().mean().item()
            tick()
    densest = max(coverage, key=coverage.get)
    print(f"densest well {densest}: {coverage[densest]:.1%}")


if __name__ == "__main__":
    main()
