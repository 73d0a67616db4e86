"""Tianshou's off-policy trainer teaches DQN CartPole, with a target network."""

import gymnasium
import numpy as np
import torch
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

np.random.seed(0)
torch.manual_seed(0)
environments = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
environments.seed(0)
network = Net(state_shape=4, action_shape=2, hidden_sizes=[32, 32])
policy = DiscreteQLearningPolicy(model=network, action_space=gymnasium.spaces.Discrete(2, seed=0), eps_training=0.1)
algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step_return_horizon=3, target_update_freq=10)
collector = Collector(algorithm, environments, VectorReplayBuffer(1000, 2), exploration_noise=True)
algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=320,
        collection_step_num_env_steps=10,
        update_step_num_gradient_steps_per_sample=0.1,
        batch_size=32,
        show_progress=False,
    )
)
