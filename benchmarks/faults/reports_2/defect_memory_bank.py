"""Collects patch features of defect-free parts for a PatchCore-style detector and scores a few test pictures."""

import argparse

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn
from torchvision.models import resnet18


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-train", type=int, default=360)
    parser.add_argument("--batch-size", type=int, default=6)
    parser.add_argument("--image-size", type=int, default=80)
    parser.add_argument("--bank-size", type=int, default=1000)
    return parser.parse_known_args()[0]


def photograph_parts(count, size):
    template = torch.randint(60, 180, (1, 3, size, size), dtype=torch.uint8)
    return template + torch.randint(30, (count, 3, size, size), dtype=torch.uint8)


def preprocess(images):
    return (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)


class PatchEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        net = resnet18()
        self.shallow = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.deep = net.layer2

    def forward(self, images):
        fine = self.shallow(images)
        coarse = F.interpolate(self.deep(fine), size=fine.shape[2:])
        maps = F.avg_pool2d(torch.cat([fine, coarse], 1), 3, stride=1, padding=1)
        return maps.permute(0, 2, 3, 1).flatten(0, 2)


class PatchCore:
    def __init__(self, bank_size):
        self.encoder = PatchEncoder().eval().to(memory_format=torch.channels_last)
        self.bank_size = bank_size
        self.embeddings = [] if FIXED else torch.empty(0, 192)  # planted: growing_step
        self.bank = None

    @torch.no_grad()
    def observe(self, images):
        patches = self.encoder(preprocess(images))
        if FIXED:
            self.embeddings.append(patches)
        else:
            self.embeddings = torch.cat([self.embeddings, patches])  # planted: growing_step

    def finalize(self):
        embeddings = torch.cat(self.embeddings) if FIXED else self.embeddings
        self.bank = embeddings[torch.randperm(len(embeddings))[: self.bank_size]]

    @torch.no_grad()
    def score(self, images):
        distances = torch.cdist(self.encoder(preprocess(images)), self.bank).amin(1)
        return distances.view(len(images), -1).amax(1)


def main():
    args = parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(8)
    parts = photograph_parts(args.num_train + 4, args.image_size)
    train, test = parts[:-4], parts[-4:]
    test[2:, :, 30:44, 30:44] = 255
    detector = PatchCore(args.bank_size)
    for images in train.split(args.batch_size):
        detector.observe(images)
        tick()
    detector.finalize()
    print("anomaly scores:", [round(score, 2) for score in detector.score(test).tolist()])


if __name__ == "__main__":
    main()
