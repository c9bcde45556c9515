"""The program behind a stored profile: it fills a window, pauses, generates text, and runs out of memory."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import stepscope

TOKENS = 20

torch.set_num_threads(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=4000, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)).eval()
with stepscope.profile("run", collectors=[stepscope.Memory(max_events=50), stepscope.ExecutionGraph()]) as profile:
    for _ in range(30):
        torch.ones(256).neg()
    profile.pause()
    time.sleep(0.1)
    profile.resume()
    model.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=TOKENS, do_sample=True, top_p=0.9, top_k=0)
    torch.empty(1 << 50)  # fails
