"""Samples text from DistilGPT2 in a loop of its own. It needs transformers, and downloads the model (350 MB)."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

torch.manual_seed(0)
text = tokenizer("The history of the steam engine begins", return_tensors="pt").input_ids
with torch.inference_mode():
    for _ in range(60):
        output = model(text)
        token = torch.multinomial(output.logits[:, -1].softmax(-1), 1)
        text = torch.cat([text, token], 1)
print(tokenizer.decode(text[0]))
