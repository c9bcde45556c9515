"""Embed sentences for a search index."""

import torch
from stopwatch import FIXED, tick
from torch import nn

torch.set_num_threads(1)
layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
encoder = nn.Sequential(nn.Embedding(3000, 384), nn.TransformerEncoder(layer, 3)).eval()
vectors = []
with torch.inference_mode():
    for _ in range(24):
        sentences = torch.randint(3000, (12, 8))
        for batch in sentences.split(12 if FIXED else 1):  # planted: unbatched
            vectors.append(encoder(batch).mean(1))  # planted: unbatched
        tick()
