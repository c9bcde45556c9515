"""Trains a character-level GPT with gradient accumulation and estimates its validation loss now and then."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from stopwatch import tick
from torch import nn


@dataclass
class GPTConfig:
    vocab_size: int = 65
    block_size: int = 64
    n_layer: int = 3
    n_head: int = 4
    n_embd: int = 128
    batch_size: int = 8
    accumulation: int = 2
    max_iters: int = 50
    eval_interval: int = 25


class Block(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        width = cfg.n_embd
        self.n_head = cfg.n_head
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(2, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.wte = nn.Embedding(cfg.vocab_size, cfg.n_embd)
        self.wpe = nn.Embedding(cfg.block_size, cfg.n_embd)
        self.blocks = nn.Sequential(*(Block(cfg) for _ in range(cfg.n_layer)), nn.LayerNorm(cfg.n_embd))
        self.lm_head = nn.Linear(cfg.n_embd, cfg.vocab_size, bias=False)

    def forward(self, idx, targets):
        x = self.blocks(self.wte(idx) + self.wpe(torch.arange(idx.size(1))))
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten())


def get_batch(data, cfg):
    starts = torch.randint(len(data) - cfg.block_size - 1, (cfg.batch_size,)).tolist()
    windows = torch.stack([data[i : i + cfg.block_size + 1] for i in starts])
    return windows[:, :-1], windows[:, 1:]


def get_lr(step, cfg):
    return 2e-3 * min((step + 1) / 5, 0.55 + 0.45 * math.cos(math.pi * step / cfg.max_iters))


@torch.no_grad()
def estimate_loss(model, data, cfg):
    return sum(model(*get_batch(data, cfg)).item() for _ in range(3)) / 3


def main():
    torch.set_num_threads(1)
    torch.manual_seed(20)
    cfg = GPTConfig()
    text = torch.randint(1, 5, (100_000,)).cumsum(0) % cfg.vocab_size
    train_data, val_data = text[:90_000], text[90_000:]
    model = GPT(cfg)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(cfg.max_iters):
        for group in optimizer.param_groups:
            group["lr"] = get_lr(step, cfg)
        running = 0.0
        for _ in range(cfg.accumulation):
            loss = model(*get_batch(train_data, cfg)) / cfg.accumulation
            loss.backward()
            running += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % cfg.eval_interval == 0:
            print(f"step {step + 1}: train {running:.3f} val {estimate_loss(model, val_data, cfg):.3f}")
        tick()


if __name__ == "__main__":
    main()
