"""Fine-tune a small BERT to tell the intents of short messages."""

import torch
from stopwatch import FIXED, tick
from transformers import BertConfig, BertForSequenceClassification

MAX_LENGTH = 96


def collate(messages):
    width = max(map(len, messages)) if FIXED else MAX_LENGTH
    ids = torch.tensor([message + [0] * (width - len(message)) for message in messages])  # planted: padding
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.randint(5, (len(messages),))}


torch.set_num_threads(1)
sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
model = BertForSequenceClassification(BertConfig(vocab_size=800, num_labels=5, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(36):
    batch = collate([torch.randint(1, 800, (length,)).tolist() for length in torch.randint(8, 36, (8,)).tolist()])
    model(**batch).loss.backward()  # planted: padding
    optimizer.step()
    optimizer.zero_grad()
    tick()
