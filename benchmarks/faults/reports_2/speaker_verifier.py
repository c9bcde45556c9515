"""Trains a speaker encoder with the generalised end-to-end loss.

https://github.com/HarryVolek/PyTorch_Speaker_Verification/pull/33
"""

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn


class hp:
    n_mels = 40
    frames = 40
    hidden = 128
    proj = 64
    corpus_speakers = 120
    speakers = 8
    utterances = 5
    epochs = 3
    lr = 1e-3


class SpeechEmbedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(hp.n_mels, hp.hidden, batch_first=True)
        self.projection = nn.Linear(hp.hidden, hp.proj)

    def forward(self, mels):
        _, (hidden, _) = self.lstm(mels)
        return F.normalize(self.projection(hidden[-1]), dim=1)


def similarity_matrix(embeddings):
    speakers, utterances, _ = embeddings.shape
    centroids = embeddings.mean(1)
    exclusive = (embeddings.sum(1, keepdim=True) - embeddings) / (utterances - 1)
    if FIXED:
        others = F.cosine_similarity(embeddings[:, :, None], centroids[None, None], dim=-1)
        own = F.cosine_similarity(embeddings, exclusive, dim=-1)
        return torch.where(torch.eye(speakers, dtype=torch.bool)[:, None], own[..., None], others)
    similarity = torch.zeros(speakers, utterances, speakers)
    for j in range(speakers):  # planted: python_loop
        for i in range(utterances):  # planted: python_loop
            for k in range(speakers):  # planted: python_loop
                centroid = exclusive[j, i] if j == k else centroids[k]  # planted: python_loop
                similarity[j, i, k] = F.cosine_similarity(embeddings[j, i], centroid, dim=0)  # planted: python_loop
    return similarity


class GE2ELoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(10.0))
        self.b = nn.Parameter(torch.tensor(-5.0))

    def forward(self, embeddings):
        logits = self.w.clamp(min=1e-6) * similarity_matrix(embeddings) + self.b
        targets = torch.arange(hp.speakers).repeat_interleave(hp.utterances)
        return F.cross_entropy(logits.flatten(0, 1), targets)


def draw_utterances(voices):
    noise = torch.randn(len(voices), hp.utterances, hp.frames, hp.n_mels)
    return (voices[:, None, None] + noise).flatten(0, 1)


def train():
    voices = 0.4 * torch.randn(hp.corpus_speakers, hp.n_mels)
    embedder, criterion = SpeechEmbedder(), GE2ELoss()
    optimizer = torch.optim.Adam([*embedder.parameters(), *criterion.parameters()], lr=hp.lr, fused=True)
    for epoch in range(hp.epochs):
        total = 0.0
        groups = torch.randperm(hp.corpus_speakers).split(hp.speakers)
        for group in groups:
            embeddings = embedder(draw_utterances(voices[group]))
            loss = criterion(embeddings.view(hp.speakers, hp.utterances, -1))
            optimizer.zero_grad()
            loss.backward()  # planted: python_loop
            nn.utils.clip_grad_norm_(embedder.parameters(), 3.0)
            optimizer.step()
            total += loss.item()
            tick()
        print(f"Epoch {epoch + 1}\tLoss {total / len(groups):.4f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(16)
    train()
