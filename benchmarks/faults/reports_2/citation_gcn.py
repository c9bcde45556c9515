"""Trains a two-layer graph convolutional network to classify the papers of a citation graph.

https://github.com/adefossez/julius/issues/5
"""

import argparse

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=48)
parser.add_argument("--hidden", type=int, default=16)
parser.add_argument("--dropout", type=float, default=0.5)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--labelled-per-step", type=int, default=1024)
args, _ = parser.parse_known_args()


def load_data(nodes=12000, edges=100000, dims=96, classes=7):
    rng = np.random.default_rng(5)
    labels = rng.integers(classes, size=nodes)
    features = rng.standard_normal((classes, dims))[labels] + rng.standard_normal((nodes, dims))
    citing, cited = rng.integers(nodes, size=(2, edges))
    adj = sp.coo_matrix((np.ones(edges, np.float32), (citing, cited)), shape=(nodes, nodes))
    return adj, torch.from_numpy(features).float(), torch.from_numpy(labels)


def normalize_adj(adj):
    adj = adj.maximum(adj.T) + sp.eye(adj.shape[0], dtype=np.float32)  # planted: rebuilt_constant
    scale = sp.diags(np.asarray(adj.sum(1)).ravel() ** -0.5)  # planted: rebuilt_constant
    return (scale @ adj @ scale).tocoo()  # planted: rebuilt_constant


def to_torch_sparse(matrix):
    indices = torch.from_numpy(np.vstack((matrix.row, matrix.col)).astype(np.int64))  # planted: rebuilt_constant
    values = torch.from_numpy(matrix.data)
    return torch.sparse_coo_tensor(indices, values, matrix.shape).coalesce()  # planted: rebuilt_constant


class GraphConvolution(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=False)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x, support):
        return torch.sparse.mm(support, self.linear(x)) + self.bias


class GCN(nn.Module):
    def __init__(self, nfeat, nhid, nclass):
        super().__init__()
        self.gc1 = GraphConvolution(nfeat, nhid)
        self.gc2 = GraphConvolution(nhid, nclass)

    def forward(self, x, adj):
        support = adj if FIXED else to_torch_sparse(normalize_adj(adj))  # planted: rebuilt_constant
        x = F.dropout(F.relu(self.gc1(x, support)), args.dropout, self.training)
        return self.gc2(x, support)


torch.set_num_threads(1)
torch.manual_seed(5)
adj, features, labels = load_data()
if FIXED:
    adj = to_torch_sparse(normalize_adj(adj))
idx_train, idx_val = torch.randperm(len(labels)).split([8000, 4000])
model = GCN(features.size(1), args.hidden, int(labels.max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr, weight_decay=5e-4)

for epoch in range(1, args.epochs + 1):
    model.train()
    batch = idx_train[torch.randperm(len(idx_train))[: args.labelled_per_step]]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(features, adj)[batch], labels[batch])
    loss.backward()
    optimizer.step()
    if epoch % 16 == 0:
        model.eval()
        with torch.no_grad():
            acc = (model(features, adj)[idx_val].argmax(1) == labels[idx_val]).float().mean()
        print(f"Epoch {epoch:03d} loss_train {loss.item():.4f} acc_val {acc.item():.4f}")
    tick()
