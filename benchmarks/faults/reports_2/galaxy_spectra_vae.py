"""Trains a variational autoencoder on standardised galaxy spectra."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d
from sklearn.preprocessing import StandardScaler
from stopwatch import FIXED, tick
from torch import nn

parser = argparse.ArgumentParser(description="Spectra VAE")
parser.add_argument("--bins", type=int, default=800)
parser.add_argument("--hidden", type=int, default=512)
parser.add_argument("--latent", type=int, default=16)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--epochs", type=int, default=4)
args, _ = parser.parse_known_args()


def simulate_spectra(count):
    rng = np.random.default_rng(19)
    templates = gaussian_filter1d(rng.standard_normal((10, args.bins)), 6, axis=1)
    flux = rng.gamma(2, 1, (count, 10)) @ templates + 0.05 * rng.standard_normal((count, args.bins))
    return StandardScaler().fit_transform(flux)


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, args.hidden),
        nn.ReLU(),
        nn.Linear(args.hidden, args.hidden),
        nn.ReLU(),
        nn.Linear(args.hidden, outputs),
    )


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(args.bins, 2 * args.latent)
        self.decoder = mlp(args.latent, args.bins)

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)  # planted: wrong_dtype
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * logvar)
        return self.decoder(z), mu, logvar  # planted: wrong_dtype


def loss_function(x, reconstruction, mu, logvar):
    kld = -0.5 * torch.sum(1 + logvar - mu.square() - logvar.exp())
    return (F.mse_loss(reconstruction, x, reduction="sum") + kld) / len(x)


def train(epoch):
    model.train()
    for rows in torch.randperm(len(train_set)).split(args.batch_size):
        batch = train_set[rows]
        optimizer.zero_grad()
        loss = loss_function(batch, *model(batch))  # planted: wrong_dtype
        loss.backward()  # planted: wrong_dtype
        optimizer.step()
        tick()
    print(f"epoch {epoch} train loss {loss.item():.2f}")


@torch.no_grad()
def test():
    model.eval()
    print(f"        test loss {loss_function(test_set, *model(test_set)).item():.2f}")


torch.set_num_threads(1)
torch.manual_seed(19)
spectra = torch.from_numpy(simulate_spectra(14 * args.batch_size))  # planted: wrong_dtype
if FIXED:
    spectra = spectra.float()
train_set, test_set = spectra[: -args.batch_size], spectra[-args.batch_size :]
model = VAE().to(spectra.dtype)  # planted: wrong_dtype
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4, fused=True)
for epoch in range(1, args.epochs + 1):
    train(epoch)
    test()
