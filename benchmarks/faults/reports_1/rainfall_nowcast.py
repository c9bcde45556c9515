"""Runs a radar nowcasting network over an archive and reports the median error for each grid cell.

https://github.com/ulissigroup/amptorch/pull/13
"""

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

GRID = 128
PAST = 4
LEADS = 2
BATCH_SIZE = 8
STEPS = 68


class Nowcaster(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(PAST, width, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, LEADS * 16, 1),
            nn.PixelShuffle(4),
        )

    def forward(self, radar):
        return F.relu(self.layers(radar) + radar[:, -1:])


class Verification:
    def __init__(self):
        self.parts = []
        self.errors = torch.empty(0, LEADS, GRID, GRID)

    def add(self, forecast, observed):
        error = (forecast - observed).abs().contiguous()
        if FIXED:
            self.parts.append(error)
        else:
            self.errors = torch.cat([self.errors, error])  # planted: growing_step

    def median_map(self, lead):
        if FIXED:
            return torch.cat([part[:, lead] for part in self.parts]).median(0).values
        return self.errors[:, lead].contiguous().median(0).values


def archive():
    for _ in range(STEPS):
        cells = torch.rand(BATCH_SIZE, PAST + LEADS, GRID // 8, GRID // 8).square()
        past, future = (part.contiguous(memory_format=torch.channels_last) for part in cells.split([PAST, LEADS], 1))
        yield F.interpolate(past, scale_factor=8), F.interpolate(future, scale_factor=8)


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    torch.manual_seed(8)
    model = Nowcaster().eval().to(memory_format=torch.channels_last)
    verification = Verification()
    for radar, observed in archive():
        verification.add(model(radar), observed)  # planted: growing_step
        tick()
    errors = verification.median_map(LEADS - 1)
    print(f"median error: best cell {errors.min():.3f}, worst cell {errors.max():.3f}")


if __name__ == "__main__":
    main()
