"""Fine-tunes a small BERT with the Hugging Face Trainer to send support tickets to the right team.

https://github.com/huggingface/transformers/issues/4842
"""

import tempfile

import numpy as np
import torch
from stopwatch import FIXED, tick
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    DataCollatorWithPadding,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

TEAMS = ["billing", "shipping", "accounts", "returns", "hardware", "other"]
WORDS = [f"word{i}" for i in range(2000)]
MAX_LEN = 96
BATCH_SIZE = 8
STEPS = 58


def build_tokenizer():
    vocab = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


def load_tickets(count):
    rng = np.random.default_rng(0)
    teams = rng.integers(len(TEAMS), size=count).tolist()
    texts = []
    for team in teams:
        length = int(np.clip(rng.lognormal(2.8, 0.35), 5, 90))
        texts.append(" ".join(WORDS[i] for i in rng.integers(team * 200, team * 200 + 1000, length)))
    return texts, teams


class Tickets(torch.utils.data.Dataset):
    def __init__(self, texts, teams, tokenizer):
        if FIXED:
            self.rows = tokenizer(texts, truncation=True, max_length=MAX_LEN)
        else:
            self.rows = tokenizer(texts, truncation=True, max_length=MAX_LEN, padding="max_length")  # planted: padding
        self.teams = teams

    def __len__(self):
        return len(self.teams)

    def __getitem__(self, index):
        return {"labels": self.teams[index], **{key: column[index] for key, column in self.rows.items()}}


class StepClock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        tick()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=MAX_LEN,
        num_labels=len(TEAMS),
    )
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            output_dir=folder,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            learning_rate=3e-4,
            optim="adamw_torch_fused",
            save_strategy="no",
            logging_steps=29,
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(
            model=BertForSequenceClassification(config),
            args=args,
            train_dataset=Tickets(*load_tickets(STEPS * BATCH_SIZE), tokenizer),
            data_collator=DataCollatorWithPadding(tokenizer),
            callbacks=[StepClock()],
        )
        trainer.train()  # planted: padding


if __name__ == "__main__":
    main()
