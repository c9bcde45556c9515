"""Score how likely a language model finds the last word of each passage."""

import torch
from stopwatch import FIXED, tick
from transformers import GPT2Config, GPT2LMHeadModel

torch.set_num_threads(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=12_000, n_embd=128, n_layer=2, n_head=4)).eval()
total = 0.0
with torch.no_grad():
    for _ in range(40):
        passages = torch.randint(12_000, (8, 65))
        logits = model(passages[:, :-1], logits_to_keep=int(FIXED)).logits.float()  # planted: unread
        total += logits.log_softmax(-1)[:, -1].gather(1, passages[:, -1:]).sum().item()  # planted: unread
        tick()
