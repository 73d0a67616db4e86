"""Checkpoints as plain PyTorch writes them: the state dicts of several objects in one file."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def save(folder: Path, parts: dict[str, Any]) -> None:
    states = {name: part.state_dict() for name, part in parts.items() if part is not None}
    if dist.get_rank() == 0:
        torch.save(states, folder / "state.pt")


def load(folder: Path, parts: dict[str, Any]) -> None:
    for name, state in torch.load(folder / "state.pt", map_location="cpu", weights_only=False).items():
        parts[name].load_state_dict(state)
