"""Trains a Wasserstein GAN with a gradient penalty to simulate calorimeter showers."""

import argparse

import torch
from stopwatch import tick
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--iterations", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--cells", type=int, default=256)
parser.add_argument("--latent-dim", type=int, default=32)
parser.add_argument("--n-critic", type=int, default=3)
parser.add_argument("--lambda-gp", type=float, default=10.0)
opt, _ = parser.parse_known_args()


def simulate_showers(count):
    centre = opt.cells * (0.3 + 0.4 * torch.rand(count, 1))
    profile = 1 / (1 + ((torch.arange(opt.cells) - centre) / 12).square())
    return profile * (1 + 0.1 * torch.randn(count, opt.cells))


def perceptron(inputs, outputs, width=320):
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


def gradient_penalty(critic, real, fake):
    mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (gradients,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return (gradients.norm(dim=1) - 1).square().mean()


torch.set_num_threads(1)
torch.manual_seed(22)
showers = simulate_showers(8000)
generator, critic = perceptron(opt.latent_dim, opt.cells), perceptron(opt.cells, 1)
optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.9), fused=True)
optimizer_d = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.9), fused=True)
history = []

for iteration in range(1, opt.iterations + 1):
    critic.requires_grad_(True)
    for _ in range(opt.n_critic):
        real = showers[torch.randint(len(showers), (opt.batch_size,))]
        with torch.no_grad():
            fake = generator(torch.randn(opt.batch_size, opt.latent_dim))
        real_score, fake_score = critic(torch.cat([real, fake])).chunk(2)
        distance = real_score.mean() - fake_score.mean()
        optimizer_d.zero_grad()
        (opt.lambda_gp * gradient_penalty(critic, real, fake) - distance).backward()
        optimizer_d.step()

    critic.requires_grad_(False)
    optimizer_g.zero_grad()
    generator_loss = -critic(generator(torch.randn(opt.batch_size, opt.latent_dim))).mean()
    generator_loss.backward()
    optimizer_g.step()

    history.append(distance.item())
    if iteration % 10 == 0:
        print(f"[{iteration}/{opt.iterations}] W {sum(history[-10:]) / 10:.3f} G {generator_loss.item():.3f}")
    tick()
