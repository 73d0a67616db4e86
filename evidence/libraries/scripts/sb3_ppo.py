"""Stable-Baselines3's PPO learns CartPole."""

from stable_baselines3 import PPO

PPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=32, n_epochs=4, seed=0, device="cpu").learn(256)
