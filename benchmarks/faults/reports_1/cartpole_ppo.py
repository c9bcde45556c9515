"""Trains an actor-critic on sixteen CartPole environments with a clipped policy objective."""

import gymnasium as gym
import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn

ENVS = 16
HORIZON = 16
GAMMA = 0.99
STEPS = 58


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())
        self.actor = nn.Linear(128, 2)
        self.critic = nn.Linear(128, 1)

    def forward(self, obs):
        hidden = self.body(obs)  # planted: one_at_a_time
        return self.actor(hidden).log_softmax(-1), self.critic(hidden).squeeze(-1)  # planted: one_at_a_time

    @torch.no_grad()
    def act(self, obs):
        log_probs, value = self(torch.from_numpy(obs))  # planted: one_at_a_time
        action = torch.multinomial(log_probs.exp(), 1)  # planted: one_at_a_time
        chosen = log_probs.gather(-1, action).squeeze(-1)  # planted: one_at_a_time
        return action.squeeze(-1).numpy(), chosen.numpy(), value.numpy()  # planted: one_at_a_time


def collect(agent, envs, current):
    obs = np.zeros((HORIZON, ENVS, 4), np.float32)
    actions = np.zeros((HORIZON, ENVS), np.int64)
    log_probs, values, rewards, alive, returns = np.zeros((5, HORIZON, ENVS), np.float32)
    for t in range(HORIZON):
        obs[t] = current
        if FIXED:
            actions[t], log_probs[t], values[t] = agent.act(current)
        else:
            for i in range(ENVS):  # planted: one_at_a_time
                actions[t, i], log_probs[t, i], values[t, i] = agent.act(current[i])  # planted: one_at_a_time
        for i, env in enumerate(envs):
            current[i], rewards[t, i], terminated, truncated, _ = env.step(int(actions[t, i]))
            alive[t, i] = not (terminated or truncated)
            if terminated or truncated:
                current[i], _ = env.reset()
    future = agent.act(current)[2]
    for t in reversed(range(HORIZON)):
        future = returns[t] = rewards[t] + GAMMA * alive[t] * future
    return [torch.from_numpy(x).flatten(0, 1) for x in (obs, actions, log_probs, returns - values, returns)]


def update(agent, optimizer, obs, actions, old_log_probs, advantages, returns):
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(3):
        log_probs, values = agent(obs)
        ratio = (log_probs.gather(1, actions[:, None]).squeeze(1) - old_log_probs).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss = 0.05 * nn.functional.smooth_l1_loss(values, returns) - gain
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(3)
    envs = [gym.make("CartPole-v1", disable_env_checker=True) for _ in range(ENVS)]
    current = np.stack([env.reset(seed=i)[0] for i, env in enumerate(envs)])
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3, fused=True)
    for _ in range(STEPS):
        loss = update(agent, optimizer, *collect(agent, envs, current))
        tick()
    print(f"last loss {loss:.3f}")


if __name__ == "__main__":
    main()
