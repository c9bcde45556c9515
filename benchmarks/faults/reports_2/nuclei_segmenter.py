"""Segments the tiles of a microscopy slide with a small U-Net and reports the Dice score.

https://github.com/instanseg/instanseg/pull/144
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn


def double_conv(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.down = nn.ModuleList(double_conv(a, b) for a, b in zip([3, *widths], widths, strict=False))
        rising = widths[::-1]
        self.up = nn.ModuleList(double_conv(a + b, b) for a, b in itertools.pairwise(rising))
        self.classifier = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))  # planted: memory_format
            x = F.max_pool2d(skips[-1], 2)  # planted: memory_format
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))  # planted: memory_format
        return self.classifier(x)


def scan_slide(num_tiles, size):
    blobs = F.interpolate(torch.rand(num_tiles, 1, 10, 10), size=size, mode="bilinear") > 0.6
    tiles = torch.randint(90, (num_tiles, 3, size, size), dtype=torch.uint8) + 140 * blobs.to(torch.uint8)
    return tiles, blobs


def load_network(args):
    net = UNet(args.widths).eval()  # planted: memory_format
    return net.to(memory_format=torch.channels_last) if FIXED else net  # planted: memory_format


def prepare(tiles):
    x = tiles / 127.5 - 1  # planted: memory_format
    return x.contiguous(memory_format=torch.channels_last) if FIXED else x  # planted: memory_format


def dice_coefficient(predicted, truth):
    overlap = (predicted & truth).count_nonzero()
    return (2 * overlap / (predicted.count_nonzero() + truth.count_nonzero() + 1)).item()


@torch.inference_mode()
def evaluate(net, tiles, masks, args):
    scores = []
    for batch, truth in zip(tiles.split(args.batch_size), masks.split(args.batch_size), strict=True):
        probabilities = net(prepare(batch)).sigmoid()  # planted: memory_format
        scores.append(dice_coefficient(probabilities > args.threshold, truth))
        tick()
    return sum(scores) / len(scores)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tile-size", type=int, default=128)
    parser.add_argument("--num-tiles", type=int, default=480)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--widths", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--threshold", type=float, default=0.5)
    args, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(10)
    tiles, masks = scan_slide(args.num_tiles, args.tile_size)
    print(f"mean Dice {evaluate(load_network(args), tiles, masks, args):.4f}")


if __name__ == "__main__":
    main()
