"""Trains a BERT4Rec model to fill in the masked tracks of listening sessions.

https://github.com/facebookresearch/pytext/pull/957
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn


@dataclass
class TrainConfig:
    num_tracks: int = 6000
    session_len: int = 40
    hidden: int = 96
    mask_prob: float = 0.15
    batch_size: int = 16
    num_epochs: int = 3

    @property
    def mask_token(self):
        return self.num_tracks


def sample_sessions(count, cfg):
    start = torch.randint(cfg.num_tracks, (count, 1))
    return (start + torch.randint(1, 6, (count, cfg.session_len)).cumsum(1)) % cfg.num_tracks


def apply_cloze(sessions, cfg):
    hidden = torch.rand(sessions.shape) < cfg.mask_prob
    return sessions.masked_fill(hidden, cfg.mask_token), sessions.masked_fill(~hidden, -100)


class Bert4Rec(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.tracks = nn.Embedding(cfg.num_tracks + 1, cfg.hidden)
        self.positions = nn.Parameter(torch.zeros(cfg.session_len, cfg.hidden))
        block = nn.TransformerEncoderLayer(cfg.hidden, 2, 4 * cfg.hidden, 0.0, "gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2)
        self.out = nn.Linear(cfg.hidden, cfg.num_tracks)

    def forward(self, sessions):
        return self.blocks(self.tracks(sessions) + self.positions)


class ClozeTrainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.model = Bert4Rec(cfg)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)

    def calculate_loss(self, inputs, labels):
        states, labels = self.model(inputs).flatten(0, 1), labels.flatten()
        if FIXED:
            keep = labels != -100
            states, labels = states[keep], labels[keep]
        logits = self.model.out(states)  # planted: unread_result
        return F.cross_entropy(logits, labels, ignore_index=-100)  # planted: unread_result

    def train_one_epoch(self, sessions):
        self.model.train()
        for rows in torch.randperm(len(sessions)).split(self.cfg.batch_size):
            loss = self.calculate_loss(*apply_cloze(sessions[rows], self.cfg))
            self.optimizer.zero_grad()
            loss.backward()  # planted: unread_result
            self.optimizer.step()
            tick()
        return loss.item()

    @torch.no_grad()
    def recall_at(self, k, sessions):
        self.model.eval()
        inputs = sessions.clone()
        inputs[:, -1] = self.cfg.mask_token
        ranked = self.model.out(self.model(inputs)[:, -1]).topk(k).indices
        return (ranked == sessions[:, -1:]).any(1).float().mean().item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(7)
    cfg = TrainConfig()
    train, held_out = sample_sessions(240, cfg), sample_sessions(48, cfg)
    trainer = ClozeTrainer(cfg)
    for epoch in range(cfg.num_epochs):
        loss = trainer.train_one_epoch(train)
        print(f"epoch {epoch} loss {loss:.3f} recall@20 {trainer.recall_at(20, held_out):.3f}")


if __name__ == "__main__":
    main()
