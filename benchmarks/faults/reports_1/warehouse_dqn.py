"""Teaches a warehouse robot to reach a parcel on a grid with deep Q-learning.

https://github.com/pfnet/pfrl/issues/189
"""

import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from stopwatch import FIXED, tick
from torch import nn

SIDE = 20
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
BATCH_SIZE = 256
STEPS = 48


class Warehouse(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (3 * SIDE * SIDE,), np.float32)
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.shelves = self.np_random.random((SIDE, SIDE)) < 0.15
        self.robot, self.parcel = self.np_random.integers(SIDE, size=(2, 2))
        self.age = 0
        return self.view(), {}

    def view(self):
        planes = np.zeros((3, SIDE, SIDE), np.float32)
        planes[0] = self.shelves
        planes[1][tuple(self.robot)] = planes[2][tuple(self.parcel)] = 1
        return planes.ravel()

    def step(self, action):
        target = (self.robot + MOVES[action]) % SIDE
        if not self.shelves[tuple(target)]:
            self.robot = target
        self.age += 1
        arrived = bool((self.robot == self.parcel).all())
        return self.view(), 1.0 if arrived else -0.01, arrived, self.age >= 40, {}


class Learner:
    def __init__(self, env):
        self.env = env
        self.state, _ = env.reset(seed=13)
        self.memory = deque(maxlen=4000)
        inputs = env.observation_space.shape[0]
        self.q = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 4))
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr=5e-4, fused=True)

    @torch.no_grad()
    def explore(self, moves, epsilon):
        for _ in range(moves):
            greedy = random.random() > epsilon
            action = int(self.q(torch.from_numpy(self.state)).argmax()) if greedy else random.randrange(len(MOVES))
            after, reward, done, timed_out, _ = self.env.step(action)
            self.memory.append((self.state, action, reward, after, done))
            self.state = self.env.reset()[0] if done or timed_out else after

    def learn(self):
        states, actions, rewards, afters, dones = zip(*random.sample(self.memory, BATCH_SIZE), strict=True)
        if FIXED:
            states = torch.from_numpy(np.stack(states))
            afters = torch.from_numpy(np.stack(afters))
        else:
            states = torch.tensor(states, dtype=torch.float32)  # planted: tensor_from_list
            afters = torch.tensor(afters, dtype=torch.float32)  # planted: tensor_from_list
        goal = torch.tensor(rewards) + 0.95 * self.target(afters).amax(1) * ~torch.tensor(dones)
        loss = F.smooth_l1_loss(self.q(states).gather(1, torch.tensor(actions)[:, None]).squeeze(1), goal)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(13)
    random.seed(13)
    learner = Learner(Warehouse())
    learner.explore(2000, epsilon=1.0)
    for step in range(STEPS):
        learner.explore(4, epsilon=max(0.1, 1 - step / STEPS))
        loss = learner.learn()
        if step % 16 == 15:
            learner.target.load_state_dict(learner.q.state_dict())
            print(f"update {step + 1}: loss {loss:.5f}")
        tick()


if __name__ == "__main__":
    main()
