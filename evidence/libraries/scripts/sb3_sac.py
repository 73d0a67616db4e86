"""Stable-Baselines3's SAC learns Pendulum, with optimizers for the actor, the critics and the entropy's weight."""

from stable_baselines3 import SAC

agent = SAC(
    "MlpPolicy",
    "Pendulum-v1",
    buffer_size=1000,
    learning_starts=64,
    batch_size=32,
    policy_kwargs={"net_arch": [32, 32]},
    seed=0,
    device="cpu",
)
agent.learn(100)
