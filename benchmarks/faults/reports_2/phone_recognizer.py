"""Trains a convolutional CTC model to recognise phones in short spoken commands.

https://github.com/yoyolicoris/music-spectrogram-diffusion-pytorch/issues/35
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


def get_args():
    parser = argparse.ArgumentParser(description="CTC phone recogniser")
    parser.add_argument("--n-mels", type=int, default=40)
    parser.add_argument("--n-phones", type=int, default=42)
    parser.add_argument("--channels", type=int, default=96)
    parser.add_argument("--max-frames", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3)
    return parser.parse_known_args()[0]


class Utterances(Dataset):
    def __init__(self, count, args):
        rng = np.random.default_rng(1)
        self.max_frames = args.max_frames
        frames = np.clip(rng.gamma(8, 17, count).astype(int), 50, args.max_frames)
        self.fbanks = [rng.standard_normal((n, args.n_mels), dtype=np.float32) for n in frames]
        self.phones = [rng.integers(1, args.n_phones, n // 12) for n in frames]

    def __len__(self):
        return len(self.fbanks)

    def __getitem__(self, index):
        fbank = self.fbanks[index]
        fbank = fbank - fbank.mean(0)
        length = len(fbank)
        if not FIXED:
            fbank = np.pad(fbank, ((0, self.max_frames - length), (0, 0)))  # planted: padding
        return torch.from_numpy(fbank), length, torch.from_numpy(self.phones[index])


def collate(items):
    fbanks, lengths, phones = zip(*items, strict=True)
    target_lengths = torch.tensor([len(p) for p in phones])
    return pad_sequence(fbanks, batch_first=True), torch.tensor(lengths), torch.cat(phones), target_lengths


class AcousticModel(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.subsample = nn.Conv1d(args.n_mels, args.channels, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(nn.Conv1d(args.channels, 2 * args.channels, 5, padding=2) for _ in range(3))
        self.output = nn.Conv1d(args.channels, args.n_phones, 1)

    def forward(self, fbanks, lengths):
        x = F.relu(self.subsample(fbanks.transpose(1, 2)))
        lengths = (lengths + 1) // 2
        mask = (torch.arange(x.size(2)) < lengths[:, None]).unsqueeze(1)
        for block in self.blocks:
            x = x + F.glu(block(x * mask), dim=1)  # planted: padding
        return self.output(x).permute(2, 0, 1).log_softmax(-1), lengths


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(1)
    loader = DataLoader(Utterances(120, args), args.batch_size, shuffle=True, collate_fn=collate)
    model = AcousticModel(args)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-4, fused=True)
    for epoch in range(1, args.epochs + 1):
        losses = []
        for fbanks, lengths, targets, target_lengths in loader:
            log_probs, out_lengths = model(fbanks, lengths)  # planted: padding
            loss = F.ctc_loss(log_probs, targets, out_lengths, target_lengths, zero_infinity=True)
            optimizer.zero_grad()
            loss.backward()  # planted: padding
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            losses.append(loss.item())
            tick()
        print(f"epoch {epoch}: ctc {np.mean(losses):.3f}")


if __name__ == "__main__":
    main(get_args())
