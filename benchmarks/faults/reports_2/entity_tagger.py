"""Trains a Transformer tagger for named entities and reports token accuracy after each epoch.

https://github.com/chanind/frame-semantic-transformer/pull/1
"""

import random
from dataclasses import dataclass

import torch
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader

PAD, IGNORE = 0, -100


@dataclass
class Config:
    vocab_size: int = 2000
    num_tags: int = 9
    d_model: int = 128
    num_layers: int = 2
    max_seq_len: int = 96
    batch_size: int = 16
    epochs: int = 3
    lr: float = 1e-3


def read_corpus(count, cfg):
    sentences = []
    for _ in range(count):
        length = min(cfg.max_seq_len, 3 + int(random.lognormvariate(2.6, 0.45)))
        words = torch.randint(1, cfg.vocab_size, (length,))
        sentences.append((words, words % cfg.num_tags))
    return sentences


class Batcher:
    def __init__(self, cfg):
        self.cfg = cfg

    def __call__(self, examples):
        width = max(len(words) for words, _ in examples) if FIXED else self.cfg.max_seq_len  # planted: padding
        tokens = torch.full((len(examples), width), PAD)  # planted: padding
        labels = torch.full((len(examples), width), IGNORE)  # planted: padding
        for row, (words, tags) in enumerate(examples):
            tokens[row, : len(words)] = words
            labels[row, : len(tags)] = tags
        return tokens, labels


class Tagger(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.words = nn.Embedding(cfg.vocab_size, cfg.d_model, padding_idx=PAD)
        self.positions = nn.Embedding(cfg.max_seq_len, cfg.d_model)
        layer = nn.TransformerEncoderLayer(cfg.d_model, 4, 4 * cfg.d_model, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, cfg.num_layers, enable_nested_tensor=False)
        self.head = nn.Linear(cfg.d_model, cfg.num_tags)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions.weight[: tokens.size(1)]
        x = self.encoder(x, src_key_padding_mask=tokens == PAD)  # planted: padding
        return self.head(x)


def train_epoch(model, loader, optimizer):
    model.train()
    total = 0.0
    for tokens, labels in loader:
        logits = model(tokens)  # planted: padding
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE)
        optimizer.zero_grad()
        loss.backward()  # planted: padding
        optimizer.step()
        total += loss.item()
        tick()
    return total / len(loader)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = seen = 0
    for tokens, labels in loader:
        correct += (model(tokens).argmax(-1) == labels).sum().item()
        seen += (labels != IGNORE).sum().item()
    return correct / seen


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    cfg = Config()
    train = DataLoader(read_corpus(240, cfg), cfg.batch_size, shuffle=True, collate_fn=Batcher(cfg))
    dev = DataLoader(read_corpus(32, cfg), cfg.batch_size, collate_fn=Batcher(cfg))
    model = Tagger(cfg)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, fused=True)
    for epoch in range(cfg.epochs):
        loss = train_epoch(model, train, optimizer)
        print(f"epoch {epoch} loss {loss:.3f} dev accuracy {evaluate(model, dev):.3f}")


if __name__ == "__main__":
    main()
