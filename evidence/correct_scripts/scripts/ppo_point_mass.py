"""Steer a point mass to the origin with PPO in fp32, taking four minibatch steps on each rollout."""

import sys

import numpy as np
import torch
import torch.nn as nn
from torch.distributions import Normal


def net(outputs, gain):
    layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, outputs))
    nn.init.orthogonal_(layers[-1].weight, gain)
    return layers


seed, steps = map(int, sys.argv[1:3])
np.random.seed(seed)
torch.manual_seed(seed)
num_envs, horizon, gamma, gae_lambda, clip_coef = 8, 8, 0.99, 0.95, 0.2
actor, critic, logstd = net(2, 0.01), net(1, 1.0), nn.Parameter(torch.zeros(2))
params = [*actor.parameters(), *critic.parameters(), logstd]
optimizer = torch.optim.Adam(params, lr=3e-3, eps=1e-5)


@torch.no_grad()
def rollout():
    obs, trace = torch.randn(num_envs, 2), []
    for _ in range(horizon):
        policy = Normal(actor(obs), logstd.exp())
        action = policy.sample()
        following = obs + 0.2 * action.clamp(-1, 1)
        value = critic(obs).squeeze(1)
        delta = -following.norm(dim=1) + gamma * critic(following).squeeze(1) - value
        trace.append([obs, action, policy.log_prob(action).sum(1), value, delta])
        obs = following
    for t in reversed(range(horizon - 1)):
        trace[t][4] += gamma * gae_lambda * trace[t + 1][4]
    return [torch.cat(column) for column in zip(*trace, strict=True)]


for update in range(steps):
    if update % 4 == 0:
        obs, actions, logprobs, values, advantages = rollout()
        minibatches = np.random.permutation(len(obs)).reshape(4, -1)
    mb = minibatches[update % 4]
    policy = Normal(actor(obs[mb]), logstd.exp())
    ratio = (policy.log_prob(actions[mb]).sum(1) - logprobs[mb]).exp()
    adv = (advantages[mb] - advantages[mb].mean()) / (advantages[mb].std() + 1e-8)
    pg_loss = torch.max(-adv * ratio, -adv * ratio.clamp(1 - clip_coef, 1 + clip_coef)).mean()
    v_loss = 0.5 * ((critic(obs[mb]).squeeze(1) - (values + advantages)[mb]) ** 2).mean()
    loss = pg_loss - 0.01 * policy.entropy().sum(1).mean() + 0.5 * v_loss

    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 0.5)
    optimizer.step()
    print(f"update={update} pg_loss={pg_loss.item():.4f} v_loss={v_loss.item():.4f}")
