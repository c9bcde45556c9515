"""Measures how well a network-intrusion classifier holds up under small worst-case changes to its inputs."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import make_classification
from sklearn.metrics import confusion_matrix
from stopwatch import tick
from torch import nn

FEATURES = 80
CLASSES = 5
RADIUS = 0.1
ROUNDS = 5
BATCH_SIZE = 256
STEPS = 54

torch.set_num_threads(1)
torch.manual_seed(24)

table, kinds = make_classification(STEPS * BATCH_SIZE, FEATURES, n_informative=30, n_classes=CLASSES, random_state=24)
table = (table - table.mean(0)) / table.std(0)
all_flows = torch.from_numpy(np.ascontiguousarray(table, dtype=np.float32))
all_labels = torch.from_numpy(kinds)

detector = nn.Sequential(
    nn.Linear(FEATURES, 640),
    nn.ReLU(inplace=True),
    nn.Linear(640, 640),
    nn.ReLU(inplace=True),
    nn.Linear(640, 512),
    nn.ReLU(inplace=True),
    nn.Linear(512, CLASSES),
)
detector.eval().requires_grad_(False)


def worst_case(flows, labels):
    shift = torch.empty_like(flows).uniform_(-RADIUS, RADIUS)
    for _ in range(ROUNDS):
        shift.requires_grad_()
        loss = F.cross_entropy(detector(flows + shift), labels)
        (slope,) = torch.autograd.grad(loss, shift)
        shift = (shift.detach() + RADIUS / 2 * slope.sign()).clamp(-RADIUS, RADIUS)
    return flows + shift


verdicts, right = [], 0
for flows, labels in zip(all_flows.split(BATCH_SIZE), all_labels.split(BATCH_SIZE), strict=True):
    verdict = detector(worst_case(flows, labels)).argmax(1)
    verdicts.append(verdict)
    right += (verdict == labels).sum().item()
    tick()

print(f"robust accuracy {right / len(all_labels):.1%}")
print(confusion_matrix(kinds, torch.cat(verdicts).numpy()))
