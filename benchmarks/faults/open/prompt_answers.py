"""Answer a list of prompts with a small language model."""

import torch
from stopwatch import FIXED, tick
from transformers import Qwen2Config, Qwen2ForCausalLM

torch.set_num_threads(1)
sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
model = Qwen2ForCausalLM(Qwen2Config(vocab_size=2000, num_hidden_layers=3, **sizes)).eval()
for _ in range(14):
    for prompts in torch.randint(1, 2000, (6, 10)).split(6 if FIXED else 1):  # planted: unbatched
        model.generate(prompts, max_new_tokens=8, do_sample=False, pad_token_id=0)  # planted: unbatched
    tick()
