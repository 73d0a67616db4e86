"""Saves and loads checkpoints as plain PyTorch code does."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch

from halfcheck import StepStrategy


class InOneFile(StepStrategy):
    """A base for strategies whose checkpoint is one file of state dicts, written by rank 0."""

    @abstractmethod
    def parts(self) -> dict[str, Any]:
        """Return the objects whose state dicts make up the checkpoint. None stands for one that this run lacks."""

    def save(self, folder: Path) -> None:
        self.write(folder / "state.pt", is_writer=self.job.rank == 0)

    def load(self, folder: Path) -> None:
        self.read(folder / "state.pt")

    def write(self, file: Path, is_writer: bool) -> None:
        """Every rank has to call this, since a state dict may be a collective."""
        states = {name: part.state_dict() for name, part in self.parts().items() if part is not None}
        if is_writer:
            torch.save(states, file)

    def read(self, file: Path) -> None:
        parts = self.parts()
        for name, state in torch.load(file, map_location="cpu", weights_only=False).items():
            if self.job.scenario.load != "weights" or name in ("model", "masters"):
                parts[name].load_state_dict(state)
