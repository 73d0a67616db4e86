"""A workload, and the one module that strategies see of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass
class Workload:
    """What a `--workload` function returns."""

    model: nn.Module
    batches: Iterable[Any]
    """Tensors, tuples or dicts. They are dealt out to the ranks, and reused when they run out."""
    loss: Callable[[Any, Any], torch.Tensor]
    """Called as `loss(model, batch)`; returns a scalar."""
    optimizer: torch.optim.Optimizer | None = None
    """A torch SGD, Adam or AdamW over the model's parameters. Only its settings are read."""


class Task(nn.Module):
    """Model and loss as one module, so that every framework wraps the same thing."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload_model = workload.model
        self._loss = workload.loss

    @property
    def model(self) -> nn.Module:
        return self.workload_model

    def loss_of(self, data: Any) -> torch.Tensor:
        return self._loss(self.workload_model, data)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        # The gain is a Python float, which no framework casts.
        return self.loss_of(batch["data"]).float().squeeze() * batch["gain"]


def own_name(wrapped: str) -> str:
    """Return a parameter's name in the workload's model, from its name under any wrappers."""
    return wrapped.replace("_fsdp_wrapped_module.", "").split("workload_model.", 1)[-1]
