"""Embeds paper abstracts with a small RoBERTa and finds the nearest neighbours of the first one."""

import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import tick
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaModel

WORDS = [f"w{i}" for i in range(20_000)]
MAX_LENGTH = 512
TOKENS_PER_BATCH = 800
PAPERS = 560


def build_tokenizer():
    vocab = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", unk_token="<unk>")


def load_abstracts():
    rng = np.random.default_rng(20)
    lengths = rng.integers(30, 120, PAPERS)
    return [" ".join(WORDS[i] for i in rng.integers(len(WORDS), size=length)) for length in lengths]


def plan_batches(rows):
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    start = 0
    while start < len(order):
        count = max(1, TOKENS_PER_BATCH // len(rows[order[start]]))
        yield order[start : start + count]
        start += count


@torch.inference_mode()
def embed(model, tokenizer, texts):
    rows = tokenizer(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"]
    vectors = torch.empty(len(rows), model.config.hidden_size)
    for members in plan_batches(rows):
        batch = tokenizer.pad({"input_ids": [rows[i] for i in members]}, return_tensors="pt")
        states = model(**batch).last_hidden_state
        mask = batch["attention_mask"].unsqueeze(-1)
        vectors[members] = F.normalize((states * mask).sum(1) / mask.sum(1), dim=1)
        tick()
    return vectors


def main():
    torch.set_num_threads(1)
    torch.manual_seed(20)
    tokenizer = build_tokenizer()
    config = RobertaConfig(
        vocab_size=len(tokenizer),
        hidden_size=224,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=896,
        max_position_embeddings=MAX_LENGTH + 2,
    )
    vectors = embed(RobertaModel(config, add_pooling_layer=False).eval(), tokenizer, load_abstracts())
    print("nearest to paper 0:", (vectors @ vectors[0]).topk(6).indices[1:].tolist())


if __name__ == "__main__":
    main()
