"""Reranks the retrieved titles of each query with a BERT cross-encoder and reports the mean reciprocal rank.

https://github.com/Xilinx/brevitas/pull/1430
"""

import argparse
import random

import torch
from stopwatch import FIXED, tick
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

WORDS = [f"term{i}" for i in range(3000)]


def build_tokenizer():
    vocab = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


def phrase(low, high):
    return " ".join(random.choices(WORDS, k=random.randint(low, high)))


def load_run(num_queries, depth):
    return [
        {"query": phrase(2, 4), "titles": [phrase(6, 9) for _ in range(depth)], "gold": random.randrange(depth)}
        for _ in range(num_queries)
    ]


class Reranker:
    def __init__(self):
        self.tokenizer = build_tokenizer()
        config = BertConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=192,
            num_hidden_layers=4,
            num_attention_heads=4,
            intermediate_size=768,
            num_labels=1,
        )
        self.model = BertForSequenceClassification(config).eval()

    @torch.inference_mode()
    def predict(self, queries, titles):
        inputs = self.tokenizer(queries, titles, padding=True, return_tensors="pt")
        return self.model(**inputs).logits[:, 0].tolist()  # planted: one_at_a_time

    def rerank(self, query, titles):
        if FIXED:
            scores = self.predict([query] * len(titles), titles)
        else:
            scores = []
            for title in titles:  # planted: one_at_a_time
                scores.extend(self.predict([query], [title]))  # planted: one_at_a_time
        return sorted(range(len(titles)), key=scores.__getitem__, reverse=True)


def reciprocal_rank(order, gold, cutoff):
    rank = order.index(gold) + 1
    return 1 / rank if rank <= cutoff else 0.0


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--queries", type=int, default=44)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument("--cutoff", type=int, default=10)
    args, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(2)
    random.seed(2)

    reranker = Reranker()
    results = []
    for topic in load_run(args.queries, args.depth):
        order = reranker.rerank(topic["query"], topic["titles"])
        results.append(reciprocal_rank(order, topic["gold"], args.cutoff))
        tick()
    print(f"MRR@{args.cutoff}: {sum(results) / len(results):.4f}")


if __name__ == "__main__":
    main()
