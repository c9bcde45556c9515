"""Trains an ESPCN super-resolution network on random crops of aerial photographs.

https://github.com/roboflow/rf-detr/issues/1344
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_tensor


def write_photographs(folder, count, size):
    rng = np.random.default_rng(14)
    for i in range(count):
        terrain = Image.fromarray(rng.integers(230, size=(24, 24, 3), dtype=np.uint8)).resize((size, size))
        grain = rng.integers(12, size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(np.asarray(terrain) + grain).save(folder / f"{i:04d}.png", compress_level=1)


def load_img(path):
    with Image.open(path) as image:  # planted: image_decoding
        return image.convert("RGB")  # planted: image_decoding


def random_crop(image, size):
    left, top = random.randint(0, image.width - size), random.randint(0, image.height - size)
    return image.crop((left, top, left + size, top + size))


class PatchDataset(Dataset):
    def __init__(self, folder, patch_size, scale, repeat):
        self.paths = sorted(folder.glob("*.png"))
        self.patch_size, self.scale, self.repeat = patch_size, scale, repeat
        self.images = [load_img(path) for path in self.paths] if FIXED else None

    def __len__(self):
        return len(self.paths) * self.repeat

    def __getitem__(self, index):
        index %= len(self.paths)
        image = self.images[index] if FIXED else load_img(self.paths[index])  # planted: image_decoding
        high = random_crop(image, self.patch_size)
        if random.random() < 0.5:
            high = high.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        low = high.resize((self.patch_size // self.scale,) * 2, Image.Resampling.BICUBIC)
        return to_tensor(low), to_tensor(high)


def build_espcn(scale):
    return nn.Sequential(
        nn.Conv2d(3, 64, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 3 * scale**2, 3, padding=1),
        nn.PixelShuffle(scale),
    )


def train(epoch, model, loader, optimizer):
    total = 0.0
    for low, high in loader:
        loss = F.mse_loss(model(low.contiguous(memory_format=torch.channels_last)), high)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        tick()
    print(f"epoch {epoch}: PSNR {-10 * np.log10(total / len(loader)):.2f} dB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--patch-size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3)
    opt, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(14)
    random.seed(14)
    with tempfile.TemporaryDirectory() as root:
        write_photographs(Path(root), 16, 400)
        loader = DataLoader(PatchDataset(Path(root), opt.patch_size, opt.scale, 8), opt.batch_size, shuffle=True)
        model = build_espcn(opt.scale).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for epoch in range(1, opt.epochs + 1):
            train(epoch, model, loader, optimizer)


if __name__ == "__main__":
    main()
