"""Trains a residual denoiser with a pixel loss and a VGG perceptual loss."""

from collections import namedtuple
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn
from torchvision.models.vgg import cfgs, make_layers

opt = SimpleNamespace(epochs=3, batch_size=2, patch=32, sigma=0.1, lr=1e-3, lambda_feat=0.05)
VggOutputs = namedtuple("VggOutputs", ["relu1_2", "relu2_2", "relu3_3", "relu4_3"], defaults=[None] * 4)


class Vgg16(nn.Module):
    def __init__(self):
        super().__init__()
        features = make_layers(cfgs["D"][:13])
        self.slice1 = features[:4]
        self.slice2 = features[4:9]
        self.slice3 = features[9:16]
        self.slice4 = features[16:23]
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.requires_grad_(False)

    def forward(self, x):
        relu1_2 = self.slice1((x - self.mean) / self.std)
        relu2_2 = self.slice2(relu1_2)
        if FIXED:
            return VggOutputs(relu1_2, relu2_2)
        relu3_3 = self.slice3(relu2_2)  # planted: unread_result
        relu4_3 = self.slice4(relu3_3)  # planted: unread_result
        return VggOutputs(relu1_2, relu2_2, relu3_3, relu4_3)


class Denoiser(nn.Module):
    def __init__(self, width=24, depth=4):
        super().__init__()
        layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU(inplace=True)]
        for _ in range(depth - 2):
            layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x):
        return x - self.body(x)


def make_patches(count):
    patches = F.interpolate(torch.rand(count, 3, 6, 6), size=opt.patch, mode="bicubic").clamp(0, 1)
    return patches.contiguous(memory_format=torch.channels_last)


def add_noise(clean):
    return clean + opt.sigma * torch.randn_like(clean)


def perceptual_loss(vgg, output, target):
    features_output = vgg(output)  # planted: unread_result
    features_target = vgg(target)  # planted: unread_result
    return F.mse_loss(features_output.relu2_2, features_target.relu2_2)


@torch.no_grad()
def psnr(net, clean):
    return -10 * torch.log10(F.mse_loss(net(add_noise(clean)), clean)).item()


def train():
    train_set, val_set = make_patches(40), make_patches(8)
    net = Denoiser().to(memory_format=torch.channels_last)
    vgg = Vgg16().eval().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), lr=opt.lr)
    for epoch in range(opt.epochs):
        for rows in torch.randperm(len(train_set)).split(opt.batch_size):
            clean = train_set[rows]
            restored = net(add_noise(clean))
            loss = F.l1_loss(restored, clean) + opt.lambda_feat * perceptual_loss(vgg, restored, clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tick()
        print(f"[epoch {epoch + 1}/{opt.epochs}] loss {loss.item():.4f} val PSNR {psnr(net, val_set):.2f} dB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(6)
    train()
