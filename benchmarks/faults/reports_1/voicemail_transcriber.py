"""Transcribes a queue of voicemails from log-mel frames with a gated convolutional CTC model.

https://github.com/yoyolicoris/music-spectrogram-diffusion-pytorch/issues/35
"""

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn
from torch.utils.data import DataLoader

ALPHABET = "_ abcdefghijklmnopqrstuvwxyz'"
MELS = 40
MAX_FRAMES = 1000
BATCH_SIZE = 6
STEPS = 48


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, 2 * width, 5, padding=2)

    def forward(self, x, mask):
        return (x + F.glu(self.conv(x), dim=1)) * mask  # planted: padding


class Recogniser(nn.Module):
    def __init__(self, width=128, depth=5):
        super().__init__()
        self.stem = nn.Conv1d(MELS, width, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(GatedBlock(width) for _ in range(depth))
        self.letters = nn.Linear(width, len(ALPHABET))

    def forward(self, frames, lengths):
        x = F.relu(self.stem(frames))
        lengths = (lengths + 1) // 2
        mask = (torch.arange(x.shape[-1]) < lengths[:, None]).unsqueeze(1)
        x = x * mask
        for block in self.blocks:
            x = block(x, mask)
        return self.letters(x.transpose(1, 2)), lengths


def load_voicemails(count):
    rng = np.random.default_rng(1)
    lengths = np.clip(rng.gamma(12, 22, count), 60, MAX_FRAMES).astype(int)
    return [torch.from_numpy(rng.standard_normal((MELS, n), dtype=np.float32)) for n in lengths]


def collate(clips):
    lengths = torch.tensor([clip.shape[1] for clip in clips])
    width = int(lengths.max()) if FIXED else MAX_FRAMES  # planted: padding
    frames = torch.stack([F.pad(clip, (0, width - clip.shape[1])) for clip in clips])  # planted: padding
    return frames, lengths


def decode(logits, lengths):
    texts = []
    for path, length in zip(logits.argmax(-1), lengths.tolist(), strict=True):
        letters = torch.unique_consecutive(path[:length]).tolist()
        texts.append("".join(ALPHABET[i] for i in letters if i))
    return texts


@torch.inference_mode()
def transcribe(model, loader):
    transcripts = []
    for frames, lengths in loader:
        logits, lengths = model(frames, lengths)  # planted: padding
        transcripts += decode(logits, lengths)
        tick()
    return transcripts


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(1)
    queue = DataLoader(load_voicemails(STEPS * BATCH_SIZE), batch_size=BATCH_SIZE, collate_fn=collate)
    transcripts = transcribe(Recogniser().eval(), queue)
    print(len(transcripts), "voicemails,", sum(map(len, transcripts)), "characters")
