"""Trains a DeepFM click model on hashed categorical features.

https://github.com/pytorch/pytorch/issues/5309
"""

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

BUCKETS = 2**19
FIELDS = 12
WIDTH = 32
BATCH_SIZE = 512
STEPS = 48


class DeepFM(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(BUCKETS, WIDTH, sparse=FIXED)  # planted: dense_embedding
        with torch.no_grad():
            self.table.weight.mul_(0.02)
        self.tower = nn.Sequential(
            nn.Linear(FIELDS * WIDTH, 384),
            nn.ReLU(),
            nn.Linear(384, 256),
            nn.ReLU(),
            nn.Linear(256, 1),
        )

    def forward(self, features):
        vectors = self.table(features)  # planted: dense_embedding
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return pairs + self.tower(vectors.flatten(1)).squeeze(1)


def load_impressions(count):
    rng = np.random.default_rng(11)
    raw = rng.zipf(1.15, (count, FIELDS)) % 10_000_019
    hashed = (raw * 2654435761 + np.arange(FIELDS) * 40503) % BUCKETS
    clicks = rng.random(count) < np.where(raw[:, 0] < 4, 0.35, 0.08)
    return torch.from_numpy(hashed), torch.from_numpy(clicks).float()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(11)
    features, clicks = load_impressions(STEPS * BATCH_SIZE)
    model = DeepFM()
    table_optimizer = torch.optim.Adagrad(model.table.parameters(), lr=0.02, fused=not FIXED)
    tower_optimizer = torch.optim.Adam(model.tower.parameters(), lr=1e-3, fused=True)
    running = 0.0
    for rows in torch.randperm(len(clicks)).split(BATCH_SIZE):
        loss = F.binary_cross_entropy_with_logits(model(features[rows]), clicks[rows])
        model.zero_grad()
        loss.backward()  # planted: dense_embedding
        table_optimizer.step()  # planted: dense_embedding
        tower_optimizer.step()
        running += loss.item()
        tick()
    print(f"mean log loss {running / STEPS:.4f}")


if __name__ == "__main__":
    main()
