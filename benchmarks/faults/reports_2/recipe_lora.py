"""Fine-tunes LoRA adapters of a small Llama on packed recipe text with the Hugging Face Trainer.

https://github.com/bghira/SimpleTuner/pull/1184
"""

import tempfile
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from stopwatch import FIXED, tick
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


@dataclass
class ScriptArguments:
    vocab_size: int = 512
    block_size: int = 80
    lora_rank: int = 8
    micro_batch_size: int = 4
    num_blocks: int = 176
    low_memory: bool = not FIXED  # planted: checkpointing


class PackedText(torch.utils.data.Dataset):
    def __init__(self, args):
        frequencies = 1 / torch.arange(1, args.vocab_size + 1)
        stream = torch.multinomial(frequencies, args.num_blocks * args.block_size, replacement=True)
        self.blocks = stream.view(-1, args.block_size)

    def __len__(self):
        return len(self.blocks)

    def __getitem__(self, index):
        return {"input_ids": self.blocks[index], "labels": self.blocks[index]}


class StepClock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        tick()


def create_model(args):
    config = LlamaConfig(
        vocab_size=args.vocab_size,
        hidden_size=192,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    lora = LoraConfig(r=args.lora_rank, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(LlamaForCausalLM(config), lora)


def main():
    args, _ = HfArgumentParser(ScriptArguments).parse_args_into_dataclasses(return_remaining_strings=True)
    torch.set_num_threads(1)
    torch.manual_seed(9)
    with tempfile.TemporaryDirectory() as output_dir:
        training_args = TrainingArguments(
            output_dir=output_dir,
            per_device_train_batch_size=args.micro_batch_size,
            num_train_epochs=1,
            learning_rate=1e-3,
            gradient_checkpointing=args.low_memory,  # planted: checkpointing
            optim="adamw_torch_fused",
            logging_steps=22,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(create_model(args), training_args, train_dataset=PackedText(args), callbacks=[StepClock()])
        result = trainer.train()  # planted: checkpointing
    print(f"train loss {result.training_loss:.4f}")


if __name__ == "__main__":
    main()
