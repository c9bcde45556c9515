"""Trains a small transformer to predict the next byte of Python's own source code.

It has one deliberate fault for the profiler to find: every sample is encoded anew, in plain Python.
"""

import argparse
import inspect

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CONTEXT = 64


class Snippets(Dataset):
    def __init__(self, text, count):
        self.text = text
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start = index * 31 % 20_000
        tokens = [min(ord(character), 127) for character in self.text[: start + CONTEXT + 1]]
        snippet = torch.tensor(tokens[start:])
        return snippet[:-1], snippet[1:]


class ByteModel(nn.Module):
    def __init__(self, width=96, layers=4):
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.position = nn.Parameter(torch.zeros(CONTEXT, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, 128)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.position
        hidden = self.encoder(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def loss_of(model, batch, device):
    tokens, following = (tensor.to(device) for tensor in batch)
    logits = model(tokens)
    return nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = DataLoader(Snippets(inspect.getsource(argparse), 480), 16, shuffle=True, num_workers=options.workers)
    validation = DataLoader(Snippets(inspect.getsource(inspect), 64), 16)
    model = ByteModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    for epoch in range(options.epochs):
        model.train()
        for batch in training:
            loss = loss_of(model, batch, device)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = [loss_of(model, batch, device).item() for batch in validation]
        print(f"epoch {epoch}: validation loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
