"""Learns TransE embeddings of a knowledge graph with negative sampling.

https://github.com/dmlc/dgl/pull/1676
"""

import argparse

import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn


def parse_args():
    parser = argparse.ArgumentParser(description="TransE")
    parser.add_argument("--entities", type=int, default=120_000)
    parser.add_argument("--relations", type=int, default=200)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--negatives", type=int, default=8)
    parser.add_argument("--margin", type=float, default=6.0)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=3)
    return parser.parse_known_args()[0]


def read_triples(count, args):
    heads = torch.randint(args.entities, (count,))
    relations = torch.randint(args.relations, (count,))
    return torch.stack([heads, relations, (heads + 37 * relations + 1) % args.entities], 1)


class TransE(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.margin = args.margin
        self.entity = nn.Embedding(args.entities, args.dim, sparse=FIXED)  # planted: dense_embedding
        self.relation = nn.Embedding(args.relations, args.dim)
        for table in (self.entity, self.relation):
            nn.init.uniform_(table.weight, -0.1, 0.1)

    def forward(self, heads, relations, candidates):
        query = self.entity(heads) + self.relation(relations)
        return self.margin - (query[:, None] - self.entity(candidates)).abs().sum(-1)


def score_with_negatives(model, triples, num_negatives):
    heads, relations, tails = triples.T
    corrupted = torch.randint(model.entity.num_embeddings, (len(triples), num_negatives))
    return model(heads, relations, torch.cat([tails[:, None], corrupted], 1))


def train_step(model, optimizer, triples, args):
    scores = score_with_negatives(model, triples, args.negatives)
    loss = -F.logsigmoid(scores[:, 0]).mean() - F.logsigmoid(-scores[:, 1:]).mean()
    optimizer.zero_grad()
    loss.backward()  # planted: dense_embedding
    optimizer.step()  # planted: dense_embedding
    return loss.item()


@torch.no_grad()
def sampled_mrr(model, triples):
    scores = score_with_negatives(model, triples, 50)
    return (1 / (scores >= scores[:, :1]).sum(1)).mean().item()


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(11)
    train, valid = read_triples(16 * args.batch_size, args), read_triples(256, args)
    model = TransE(args)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)  # planted: dense_embedding
    for epoch in range(args.epochs):
        losses = []
        for triples in train[torch.randperm(len(train))].split(args.batch_size):
            losses.append(train_step(model, optimizer, triples, args))
            tick()
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f} valid MRR {sampled_mrr(model, valid):.4f}")


if __name__ == "__main__":
    main(parse_args())
