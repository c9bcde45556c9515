"""Trains a small GPT or ResNet for a few steps: `models.py gpt|resnet [eager|truth=FILE] [dynamic|inference|...]`."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

OPTIONS = dict(each.partition("=")[::2] for each in sys.argv[2:])


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.unflatten(-1, (4, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, dim=-1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm_1, self.attention, self.norm_2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm_1(x))
        return x + self.mlp(self.norm_2(x))


class GPT(nn.Module):
    def __init__(self, width: int = 192, words: int = 512) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(words, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if "checkpoint" in OPTIONS else layer(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), ids.flatten())


class Residual(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        stride = made // given
        self.conv_1, self.norm_1 = nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made)
        self.conv_2, self.norm_2 = nn.Conv2d(made, made, 3, 1, 1, bias=False), nn.BatchNorm2d(made)
        self.relu = nn.ReLU(inplace=True)
        halving = (nn.Conv2d(given, made, 1, stride, bias=False), nn.BatchNorm2d(made))
        self.shortcut = nn.Sequential(*(halving if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm_2(self.conv_2(self.relu(self.norm_1(self.conv_1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Residual(32, 32), Residual(32, 64), Residual(64, 64), Residual(64, 128))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.pool(self.blocks(self.stem(images))).flatten(1)).square().mean()


def train(model: nn.Module, batch: torch.Tensor) -> None:
    if "truth" in OPTIONS:
        import truth

        truth.write_to(OPTIONS["truth"])
    model.train("inference" not in OPTIONS)
    call = model if "eager" in OPTIONS else torch.compile(model, dynamic="dynamic" in OPTIONS)
    for _ in range(16):
        model.zero_grad()
        with torch.set_grad_enabled(model.training), torch.autocast(batch.device.type, enabled="bf16" in OPTIONS):
            loss = call(batch)
        if model.training:
            loss.backward()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    train(*((GPT(), torch.randint(512, (4, 128))) if sys.argv[1] == "gpt" else (ResNet(), torch.randn(8, 3, 96, 96))))
