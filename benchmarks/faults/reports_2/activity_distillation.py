"""Distils a Transformer that recognises activities from wrist sensors into a small student, with Accelerate.

https://github.com/clovaai/overhaul-distillation/issues/34
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class DistillConfig:
    channels: int = 6
    window: int = 128
    patch: int = 4
    classes: int = 8
    temperature: float = 4.0
    alpha: float = 0.7
    batch_size: int = 16
    epochs: int = 3


class SensorTransformer(nn.Module):
    def __init__(self, cfg, width, depth):
        super().__init__()
        self.patch = cfg.patch
        self.embed = nn.Linear(cfg.patch * cfg.channels, width)
        self.positions = nn.Parameter(0.02 * torch.randn(cfg.window // cfg.patch, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, cfg.classes)

    def forward(self, signal):
        patches = signal.reshape(len(signal), -1, self.patch * signal.size(2))
        return self.head(self.encoder(self.embed(patches) + self.positions).mean(1))


def record_windows(count, cfg):
    labels = torch.randint(cfg.classes, (count,))
    phase = torch.arange(cfg.window)[None, :, None] * (labels[:, None, None] + 1) / 10
    return torch.sin(phase + 6.28 * torch.rand(count, 1, cfg.channels)), labels


def augment(signal):
    return signal * (1 + 0.1 * torch.randn(len(signal), 1, signal.size(2))) + 0.2 * torch.randn_like(signal)


def kd_loss(student_logits, teacher_logits, labels, cfg):
    t = cfg.temperature
    soft = F.kl_div(F.log_softmax(student_logits / t, 1), F.softmax(teacher_logits / t, 1), reduction="batchmean")
    return cfg.alpha * t * t * soft + (1 - cfg.alpha) * F.cross_entropy(student_logits, labels)


@torch.no_grad()
def validate(model, signals, labels):
    model.eval()
    return (model(signals).argmax(1) == labels).float().mean().item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(15)
    cfg = DistillConfig()
    accelerator = Accelerator(cpu=True)
    teacher = SensorTransformer(cfg, 160, 3).eval()  # planted: needless_gradients
    if FIXED:
        teacher.requires_grad_(False)
    student = SensorTransformer(cfg, 64, 2)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3, fused=True)
    loader = DataLoader(TensorDataset(*record_windows(240, cfg)), cfg.batch_size, shuffle=True)
    held_out = record_windows(64, cfg)
    student, optimizer, loader = accelerator.prepare(student, optimizer, loader)
    for epoch in range(cfg.epochs):
        student.train()
        for signal, labels in loader:
            signal = augment(signal)
            teacher_logits = teacher(signal)  # planted: needless_gradients
            loss = kd_loss(student(signal), teacher_logits, labels, cfg)
            accelerator.backward(loss)  # planted: needless_gradients
            optimizer.step()
            optimizer.zero_grad()
            tick()
        accelerator.print(f"epoch {epoch} loss {loss.item():.4f} accuracy {validate(student, *held_out):.3f}")


if __name__ == "__main__":
    main()
