"""Trains a multi-task network that predicts twelve toxicity assays from molecular fingerprints.

https://github.com/diningphil/PyDGN/issues/36
"""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from stopwatch import FIXED, tick
from torch import nn


@dataclass
class Settings:
    bits: int = 1024
    tasks: int = 12
    hidden: int = 512
    batch_size: int = 256
    epochs: int = 5
    lr: float = 1e-3


def featurize(count, settings):
    fingerprints = (torch.rand(count, settings.bits) < 0.05).float()
    activity = fingerprints @ torch.randn(settings.bits, settings.tasks)
    return fingerprints, (activity > activity.quantile(0.8, dim=0)).float()


def compute_metrics(labels, scores):
    auroc = roc_auc_score(labels, scores, average="macro")  # planted: frequent_metrics
    auprc = average_precision_score(labels, scores, average="macro")  # planted: frequent_metrics
    return {"auroc": auroc, "auprc": auprc}


class Scorer:
    def __init__(self):
        self.labels, self.scores, self.history = [], [], []

    def update(self, labels, logits):
        labels, scores = labels.numpy(), logits.detach().sigmoid().numpy()
        if FIXED:
            self.labels.append(labels)
            self.scores.append(scores)
        else:
            self.history.append(compute_metrics(labels, scores))  # planted: frequent_metrics

    def summary(self):
        if FIXED:
            return compute_metrics(np.concatenate(self.labels), np.concatenate(self.scores))
        return {name: np.mean([entry[name] for entry in self.history]) for name in self.history[0]}


def build_network(settings):
    return nn.Sequential(
        nn.Linear(settings.bits, settings.hidden),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Linear(settings.hidden, settings.hidden),
        nn.ReLU(),
        nn.Linear(settings.hidden, settings.tasks),
    )


def run_epoch(network, optimizer, fingerprints, labels, settings):
    network.train()
    scorer = Scorer()
    for rows in torch.randperm(len(labels)).split(settings.batch_size):
        logits = network(fingerprints[rows])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scorer.update(labels[rows], logits)  # planted: frequent_metrics
        tick()
    return scorer.summary()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(18)
    settings = Settings()
    fingerprints, labels = featurize(16 * settings.batch_size, settings)
    cut = 15 * settings.batch_size
    network = build_network(settings)
    optimizer = torch.optim.Adam(network.parameters(), lr=settings.lr, fused=True)
    for epoch in range(settings.epochs):
        train = run_epoch(network, optimizer, fingerprints[:cut], labels[:cut], settings)
        network.eval()
        with torch.no_grad():
            valid = nn.functional.binary_cross_entropy_with_logits(network(fingerprints[cut:]), labels[cut:])
        print(f"epoch {epoch} AUROC {train['auroc']:.3f} AUPRC {train['auprc']:.3f} valid loss {valid:.4f}")


if __name__ == "__main__":
    main()
