"""Tunes LoRA adapters of a small Llama on packed recipe text with Accelerate.

https://github.com/bghira/SimpleTuner/pull/1184
"""

from dataclasses import dataclass

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from stopwatch import FIXED, tick
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

STEPS = 44


@dataclass
class Settings:
    vocab: int = 512
    block: int = 64
    batch_size: int = 4
    rank: int = 8
    learning_rate: float = 1e-3
    gradient_checkpointing: bool = not FIXED  # planted: checkpointing


def build_model(settings):
    config = LlamaConfig(
        vocab_size=settings.vocab,
        hidden_size=192,
        intermediate_size=512,
        num_hidden_layers=5,
        num_attention_heads=6,
        num_key_value_heads=6,
        max_position_embeddings=settings.block,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if settings.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})  # planted: checkpointing
    adapters = LoraConfig(r=settings.rank, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, adapters)


def load_recipes(settings):
    frequency = 1 / torch.arange(1, settings.vocab + 1)
    stream = torch.multinomial(frequency, STEPS * settings.batch_size * settings.block, replacement=True)
    return DataLoader(TensorDataset(stream.view(-1, settings.block)), batch_size=settings.batch_size, shuffle=True)


def train(settings):
    accelerator = Accelerator(cpu=True)
    torch.set_num_threads(1)
    torch.manual_seed(9)
    model = build_model(settings)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=settings.learning_rate, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 5, STEPS)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, load_recipes(settings), schedule)
    model.train()
    for step, (tokens,) in enumerate(loader, 1):
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)  # planted: checkpointing
        accelerator.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 16 == 0:
            accelerator.print(f"step {step}: loss {loss.item():.3f}")
        tick()


if __name__ == "__main__":
    train(Settings())
