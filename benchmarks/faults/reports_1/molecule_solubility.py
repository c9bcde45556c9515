"""Trains a message-passing network to predict the solubility of small molecules.

https://github.com/HarryVolek/PyTorch_Speaker_Verification/pull/33
"""

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

ELEMENTS = 10
WIDTH = 128
BATCH_SIZE = 16
STEPS = 46


def random_molecule(rng):
    size = int(rng.integers(10, 26))
    atoms = rng.integers(ELEMENTS, size=size)
    later = np.arange(1, size)
    earlier = np.maximum(later - rng.integers(1, 4, size - 1), 0)
    bonds = np.stack([np.concatenate([later, earlier]), np.concatenate([earlier, later])])
    return torch.from_numpy(atoms), torch.from_numpy(bonds), float((atoms < 3).mean() * 4 - size / 15)


def merge(molecules):
    atoms, bonds, targets = zip(*molecules, strict=True)
    sizes = torch.tensor([len(part) for part in atoms])
    offsets = (sizes.cumsum(0) - sizes).tolist()
    bonds = torch.cat([part + offset for part, offset in zip(bonds, offsets, strict=True)], dim=1)
    return torch.cat(atoms), bonds, torch.repeat_interleave(sizes), torch.tensor(targets)


class MessageLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(WIDTH, WIDTH)
        self.update = nn.Sequential(nn.Linear(2 * WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, states, bonds):
        source, target = bonds
        messages = self.message(states)
        if FIXED:
            received = torch.zeros_like(messages).index_add(0, target, messages.index_select(0, source))
        else:
            inbox = []
            for atom in range(len(states)):  # planted: python_loop
                neighbours = source[target == atom]  # planted: python_loop
                inbox.append(messages[neighbours].sum(0))  # planted: python_loop
            received = torch.stack(inbox)  # planted: python_loop
        return self.norm(states + self.update(torch.cat([states, received], dim=1)))


class SolubilityNet(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.element = nn.Embedding(ELEMENTS, WIDTH)
        self.layers = nn.ModuleList(MessageLayer() for _ in range(depth))
        self.contribution = nn.Linear(WIDTH, 1)

    def forward(self, atoms, bonds, owner, count):
        states = self.element(atoms)
        for layer in self.layers:
            states = layer(states, bonds)
        return torch.zeros(count).index_add(0, owner, self.contribution(states).squeeze(1)) / 16


def main():
    torch.set_num_threads(1)
    torch.manual_seed(16)
    rng = np.random.default_rng(16)
    molecules = [random_molecule(rng) for _ in range(STEPS * BATCH_SIZE)]
    loader = torch.utils.data.DataLoader(molecules, batch_size=BATCH_SIZE, shuffle=True, collate_fn=merge)
    model = SolubilityNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-4, fused=True)
    for atoms, bonds, owner, targets in loader:
        loss = F.mse_loss(model(atoms, bonds, owner, len(targets)), targets)
        optimizer.zero_grad()
        loss.backward()  # planted: python_loop
        optimizer.step()
        tick()
    print(f"last squared error {loss.item():.4f}")


if __name__ == "__main__":
    main()
