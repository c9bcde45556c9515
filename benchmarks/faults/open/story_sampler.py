"""Samples text from a small GPT-2, and gives the model the whole text again for each token."""

import torch
from stopwatch import FIXED, tick
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
torch.set_num_threads(1)

model = GPT2LMHeadModel(GPT2Config(vocab_size=4096, n_embd=256, n_layer=4, n_head=4)).eval()
text = new = torch.randint(4096, (1, 32))
cache = None
with torch.inference_mode():
    for _ in range(100):
        output = model(new if FIXED else text, cache=cache, use_cache=FIXED)  # planted: kv_cache
        cache = output.cache
        new = torch.multinomial(output.logits[:, -1].softmax(-1), 1)
        text = torch.cat([text, new], 1)
        tick()
