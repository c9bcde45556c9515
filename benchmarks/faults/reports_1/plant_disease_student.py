"""Distils a vision transformer that knows plant diseases into a smaller one for phones.

https://github.com/clovaai/overhaul-distillation/issues/34
"""

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torchvision.models import VisionTransformer

DISEASES = 12
SIZE = 48
TEMPERATURE = 3.0
BATCH_SIZE = 6
STEPS = 50


def vit(layers, width):
    model = VisionTransformer(
        SIZE, 8, num_layers=layers, num_heads=4, hidden_dim=width, mlp_dim=4 * width, num_classes=DISEASES
    )
    torch.nn.init.normal_(model.heads.head.weight, std=0.05)
    return model


class Distiller:
    def __init__(self, teacher, student):
        self.teacher = teacher.eval()  # planted: needless_gradients
        self.student = student.train()
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=5e-4, fused=True)

    def soft_targets(self, leaves):
        return F.softmax(self.teacher(leaves) / TEMPERATURE, dim=1)  # planted: needless_gradients

    def step(self, leaves, labels):
        if FIXED:
            with torch.no_grad():
                targets = self.soft_targets(leaves)
        else:
            targets = self.soft_targets(leaves)  # planted: needless_gradients
        logits = self.student(leaves)
        soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, dim=1), targets, reduction="batchmean")
        loss = 0.7 * TEMPERATURE**2 * soft + 0.3 * F.cross_entropy(logits, labels)
        self.optimizer.zero_grad()
        loss.backward()  # planted: needless_gradients
        self.optimizer.step()
        return loss.item()


def greenhouse_batches():
    symptoms = torch.randn(DISEASES, 3, SIZE, SIZE)
    for _ in range(STEPS):
        labels = torch.randint(DISEASES, (BATCH_SIZE,))
        yield 0.5 * symptoms[labels] + torch.randn(BATCH_SIZE, 3, SIZE, SIZE), labels


def main():
    torch.set_num_threads(1)
    torch.manual_seed(15)
    distiller = Distiller(teacher=vit(4, 192), student=vit(2, 96))
    losses = []
    for leaves, labels in greenhouse_batches():
        losses.append(distiller.step(leaves, labels))
        tick()
    print(f"loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
