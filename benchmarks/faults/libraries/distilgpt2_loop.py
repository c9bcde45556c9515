"""Samples from DistilGPT2 in a loop of its own, with no cache."""

import torch
from stopwatch import FIXED, tick
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME)
text = new = AutoTokenizer.from_pretrained(NAME)(
    "The history of the steam engine begins", return_tensors="pt"
).input_ids
cache = None
with torch.inference_mode():
    for _ in range(60):
        output = model(new if FIXED else text, cache=cache, use_cache=FIXED)  # planted: kv_cache
        cache = output.cache
        new = torch.multinomial(output.logits[:, -1].softmax(-1), 1)
        text = torch.cat([text, new], 1)
        tick()
