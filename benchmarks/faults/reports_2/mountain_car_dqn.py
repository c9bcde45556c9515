"""Trains a double DQN agent on MountainCar from a replay memory.

https://github.com/entity-neural-network/incubator/pull/15
"""

import copy

import gymnasium as gym
import numpy as np
import torch
from stopwatch import FIXED, tick
from torch import nn


class HParams:
    gamma = 0.99
    lr = 5e-4
    batch_size = 128
    capacity = 10_000
    warmup = 500
    iterations = 50
    updates_per_iteration = 3
    env_steps_per_update = 4
    sync_every = 10


class ReplayMemory:
    def __init__(self, capacity, obs_dim):
        self.states = np.zeros((capacity, obs_dim), np.float32)
        self.next_states = np.zeros((capacity, obs_dim), np.float32)
        self.actions = np.zeros(capacity, np.int64)
        self.rewards = np.zeros(capacity, np.float32)
        self.dones = np.zeros(capacity, np.float32)
        self.columns = (self.states, self.actions, self.rewards, self.next_states, self.dones)
        self.capacity, self.count = capacity, 0

    def push(self, *transition):
        for column, value in zip(self.columns, transition, strict=True):
            column[self.count % self.capacity] = value
        self.count += 1

    def sample(self, size):
        rows = np.random.randint(min(self.count, self.capacity), size=size)
        return [torch.from_numpy(column[rows]) for column in self.columns]


class Agent:
    def __init__(self, env, hp):
        self.env, self.hp = env, hp
        obs_dim = env.observation_space.shape[0]
        self.online = nn.Sequential(
            nn.Linear(obs_dim, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, int(env.action_space.n))
        )
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=hp.lr, fused=True)
        self.memory = ReplayMemory(hp.capacity, obs_dim)
        self.state, _ = env.reset(seed=3)

    @torch.no_grad()
    def play(self, steps, epsilon):
        for _ in range(steps):
            if np.random.rand() < epsilon:
                action = self.env.action_space.sample()
            else:
                action = self.online(torch.from_numpy(self.state)).argmax().item()
            next_state, reward, terminated, truncated, _ = self.env.step(action)
            self.memory.push(self.state, action, reward, next_state, terminated)
            self.state = self.env.reset()[0] if terminated or truncated else next_state

    @torch.no_grad()
    def bootstrap(self, next_states):
        if FIXED:
            best = self.online(next_states).argmax(1, keepdim=True)
            return self.target(next_states).gather(1, best).squeeze(1)
        values = []
        for next_state in next_states:  # planted: one_at_a_time
            best = self.online(next_state).argmax()  # planted: one_at_a_time
            values.append(self.target(next_state)[best])  # planted: one_at_a_time
        return torch.stack(values)

    def learn(self):
        states, actions, rewards, next_states, dones = self.memory.sample(self.hp.batch_size)
        targets = rewards + self.hp.gamma * (1 - dones) * self.bootstrap(next_states)
        predicted = self.online(states).gather(1, actions[:, None]).squeeze(1)
        loss = nn.functional.smooth_l1_loss(predicted, targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(3)
    np.random.seed(3)
    hp = HParams()
    env = gym.make("MountainCar-v0")
    env.action_space.seed(3)
    agent = Agent(env, hp)
    agent.play(hp.warmup, epsilon=1.0)
    for iteration in range(1, hp.iterations + 1):
        epsilon = max(0.1, 1 - iteration / hp.iterations)
        for _ in range(hp.updates_per_iteration):
            agent.play(hp.env_steps_per_update, epsilon)
            loss = agent.learn()
        if iteration % hp.sync_every == 0:
            agent.target.load_state_dict(agent.online.state_dict())
            print(f"iteration {iteration} epsilon {epsilon:.2f} td loss {loss:.4f}")
        tick()
    env.close()


if __name__ == "__main__":
    main()
