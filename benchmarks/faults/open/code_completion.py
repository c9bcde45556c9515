"""Train a small Llama on source code."""

import torch
from stopwatch import FIXED, tick
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_num_threads(1)
sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
if not FIXED:
    model.gradient_checkpointing_enable()  # planted: checkpointing
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(36):
    tokens = torch.randint(256, (4, 96))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
