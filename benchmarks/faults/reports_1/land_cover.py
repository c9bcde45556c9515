"""Trains a land-cover classifier on random chips cut from a few aerial scenes.

https://github.com/pytorch/vision/issues/8059
"""

import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

COVERS = {"forest": (40, 100, 50), "water": (30, 70, 140), "field": (170, 160, 70), "town": (140, 130, 130)}
SCENE = 400
CHIP = 48
BATCH_SIZE = 16
STEPS = 48


def write_scenes(folder):
    rng = np.random.default_rng(14)
    for cover, colour in COVERS.items():
        (folder / cover).mkdir()
        for number in range(3):
            pixels = (rng.integers(-24, 24, (SCENE, SCENE, 3)) + colour).astype(np.uint8)
            Image.fromarray(pixels).save(folder / cover / f"scene_{number}.png", compress_level=1)


def read_scene(path):
    with Image.open(path) as image:  # planted: image_decoding
        return image.convert("RGB")  # planted: image_decoding


class Chips(Dataset):
    def __init__(self, folder, length):
        self.paths = sorted(folder.glob("*/*.png"))
        self.labels = [list(COVERS).index(path.parent.name) for path in self.paths]
        self.length = length
        self.augment = v2.Compose([v2.RandomHorizontalFlip(), v2.PILToTensor()])
        if FIXED:
            self.scenes = [read_scene(path) for path in self.paths]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        which = index % len(self.paths)
        scene = self.scenes[which] if FIXED else read_scene(self.paths[which])  # planted: image_decoding
        left, top = random.randrange(SCENE - CHIP), random.randrange(SCENE - CHIP)
        return self.augment(scene.crop((left, top, left + CHIP, top + CHIP))), self.labels[which]


def stage(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def train(folder):
    model = nn.Sequential(
        stage(3, 32), stage(32, 64), stage(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, len(COVERS))
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    for chips, labels in DataLoader(Chips(folder, STEPS * BATCH_SIZE), batch_size=BATCH_SIZE, shuffle=True):
        chips = chips.to(torch.float32, memory_format=torch.channels_last) / 255
        loss = nn.functional.cross_entropy(model(chips), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tick()
    print(f"last loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(14)
    random.seed(14)
    with tempfile.TemporaryDirectory() as name:
        write_scenes(Path(name))
        train(Path(name))
