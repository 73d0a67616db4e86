"""Carries out `--seed`, and tells whether a script's random numbers are seeded at all."""

import os

import torch

SEED = "HALFCHECK_RUN_SEED"

_seed_by_chance: int | None = None


def apply() -> None:
    """Call this once torch is imported. `boot/sitecustomize.py` has already seeded Python and NumPy."""
    global _seed_by_chance
    _seed_by_chance = torch.initial_seed()
    if seed := os.environ.get(SEED):
        torch.manual_seed(int(seed))


def seed_in_use() -> int | None:
    return None if torch.initial_seed() == _seed_by_chance else torch.initial_seed()
