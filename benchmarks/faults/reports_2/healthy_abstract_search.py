"""Embeds paper abstracts with a BERT encoder and finds the nearest neighbours of a few of them."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from stopwatch import tick
from transformers import BertConfig, BertModel


@dataclass
class IndexConfig:
    vocab_size: int = 8000
    hidden_size: int = 192
    num_layers: int = 3
    num_documents: int = 1100
    max_length: int = 128
    tokens_per_batch: int = 1100


def load_abstracts(cfg):
    lengths = [min(cfg.max_length, int(random.gammavariate(8, 7)) + 8) for _ in range(cfg.num_documents)]
    return [[1, *random.choices(range(3, cfg.vocab_size), k=length - 2), 2] for length in lengths]


def token_budget_batches(documents, budget):
    batch = []
    for index in sorted(range(len(documents)), key=lambda i: len(documents[i])):
        if batch and (len(batch) + 1) * len(documents[index]) > budget:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def pad(rows):
    width = max(map(len, rows))
    input_ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    return input_ids, (input_ids != 0).long()


def mean_pooling(states, mask):
    weights = mask.unsqueeze(-1)
    return (states * weights).sum(1) / weights.sum(1)


def load_encoder(cfg):
    config = BertConfig(
        vocab_size=cfg.vocab_size,
        hidden_size=cfg.hidden_size,
        num_hidden_layers=cfg.num_layers,
        num_attention_heads=4,
        intermediate_size=4 * cfg.hidden_size,
    )
    return BertModel(config, add_pooling_layer=False).eval()


@torch.inference_mode()
def build_index(encoder, documents, cfg):
    index = torch.empty(len(documents), cfg.hidden_size)
    for rows in token_budget_batches(documents, cfg.tokens_per_batch):
        input_ids, mask = pad([documents[row] for row in rows])
        states = encoder(input_ids=input_ids, attention_mask=mask).last_hidden_state
        index[rows] = F.normalize(mean_pooling(states, mask), dim=1)
        tick()
    return index


def main():
    torch.set_num_threads(1)
    torch.manual_seed(24)
    random.seed(24)
    cfg = IndexConfig()
    index = build_index(load_encoder(cfg), load_abstracts(cfg), cfg)
    for query, neighbours in enumerate((index[:3] @ index.T).topk(4).indices.tolist()):
        print(f"abstract {query}: nearest {neighbours[1:]}")


if __name__ == "__main__":
    main()
