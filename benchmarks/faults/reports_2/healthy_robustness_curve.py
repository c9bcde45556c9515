"""Measures how the accuracy of an MLP-Mixer falls under projected gradient perturbations of its input."""

import argparse

import torch
import torch.nn.functional as F
from stopwatch import tick
from torch import nn


def feed_forward(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, tokens, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.token_mix, self.channel_mix = feed_forward(tokens, 32), feed_forward(width, 4 * width)

    def forward(self, x):
        x = x + self.token_mix(self.norm1(x).transpose(1, 2).contiguous()).transpose(1, 2)
        return x + self.channel_mix(self.norm2(x))


class Mixer(nn.Module):
    def __init__(self, width=160, depth=3, classes=10):
        super().__init__()
        self.embed = nn.Linear(3 * 8 * 8, width)
        self.blocks = nn.Sequential(*(MixerBlock(16, width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, images):
        patches = F.pixel_unshuffle(images, 8).flatten(2).transpose(1, 2)
        return self.head(self.blocks(self.embed(patches)).mean(1))


def perturb(model, images, labels, epsilon, steps):
    delta = torch.zeros_like(images)
    for _ in range(steps):
        delta.requires_grad_()
        loss = F.cross_entropy(model((images + delta).clamp(0, 1)), labels)
        (gradient,) = torch.autograd.grad(loss, delta)
        delta = (delta.detach() + epsilon / 2 * gradient.sign()).clamp(-epsilon, epsilon)
    return (images + delta).clamp(0, 1)


def robust_accuracy(model, images, labels, epsilon, args):
    correct = 0
    for batch, target in zip(images.split(args.batch_size), labels.split(args.batch_size), strict=True):
        perturbed = perturb(model, batch, target, epsilon, args.steps)
        with torch.no_grad():
            correct += (model(perturbed).argmax(1) == target).sum().item()
        tick()
    return correct / len(labels)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epsilons", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--samples", type=int, default=336)
    args, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(23)
    model = Mixer().eval().requires_grad_(False)
    for epsilon in args.epsilons:
        images, labels = torch.rand(args.samples, 3, 32, 32), torch.randint(10, (args.samples,))
        print(f"eps {epsilon}/255: accuracy {robust_accuracy(model, images, labels, epsilon / 255, args):.3f}")


if __name__ == "__main__":
    main()
