"""Reranks the products that a keyword search returned for each query with an ELECTRA cross-encoder.

https://github.com/suzgunmirac/crowd-sampling/issues/2
"""

import random

import torch
from stopwatch import FIXED, tick
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ElectraConfig, ElectraForSequenceClassification, PreTrainedTokenizerFast

TERMS = [f"term{i}" for i in range(3000)]
CANDIDATES = 16
STEPS = 50


def build_tokenizer():
    vocab = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *TERMS])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


class Reranker:
    def __init__(self):
        self.tokenizer = build_tokenizer()
        config = ElectraConfig(
            vocab_size=len(self.tokenizer),
            embedding_size=128,
            hidden_size=128,
            num_hidden_layers=4,
            num_attention_heads=4,
            intermediate_size=512,
            num_labels=1,
        )
        self.model = ElectraForSequenceClassification(config).eval()

    def score(self, query, title):
        inputs = self.tokenizer(query, title, return_tensors="pt")  # planted: one_at_a_time
        return self.model(**inputs).logits.item()  # planted: one_at_a_time

    def score_all(self, query, titles):
        inputs = self.tokenizer([query] * len(titles), titles, padding=True, return_tensors="pt")
        return self.model(**inputs).logits.squeeze(1).tolist()

    @torch.inference_mode()
    def best(self, query, titles, keep=5):
        if FIXED:
            scores = self.score_all(query, titles)
            return sorted(zip(scores, titles, strict=True), reverse=True)[:keep]
        scored = []
        for title in titles:  # planted: one_at_a_time
            scored.append((self.score(query, title), title))  # planted: one_at_a_time
        return sorted(scored, reverse=True)[:keep]


def phrase(rng, shortest, longest):
    return " ".join(rng.choices(TERMS, k=rng.randint(shortest, longest)))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(2)
    rng = random.Random(2)
    catalogue = [phrase(rng, 6, 10) for _ in range(5000)]
    reranker = Reranker()
    pages = []
    for _ in range(STEPS):
        query = phrase(rng, 2, 4)
        pages.append(reranker.best(query, rng.sample(catalogue, CANDIDATES)))
        tick()
    print(f"mean top score {sum(page[0][0] for page in pages) / len(pages):.4f}")


if __name__ == "__main__":
    main()
