"""A workload, and the one module that strategies see of it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfcheck.errors import BadInput
from halfcheck.trace import randomness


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
        self._generators = _own_generators(workload)

    @property
    def model(self) -> nn.Module:
        return self.workload_model

    def loss_of(self, data: Any) -> torch.Tensor:
        return self._loss(self.workload_model, data)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        # The gain and the seed are Python numbers, which no framework casts.
        with randomness.seeded(batch.get("seed", 0), self._generators):
            loss = self.loss_of(batch["data"])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {[*loss.shape]}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise BadInput(f"loss(model, batch) gave {got}; it must give a scalar tensor with a gradient")
        return loss.float().squeeze() * batch["gain"]


def _own_generators(workload: Workload) -> list[Any]:
    """Find the random generators that the layers and the loss hold, or that stand beside them in their files."""
    holders = [workload.loss, *workload.model.modules()]
    files = [sys.modules.get(name) for name in dict.fromkeys(getattr(each, "__module__", "") for each in holders)]
    values = [value for each in (*holders, *files) for value in getattr(each, "__dict__", {}).values()]
    if inspect.isfunction(workload.loss):
        values += inspect.getclosurevars(workload.loss).nonlocals.values()
    return [value for value in values if issubclass(type(value), randomness.GENERATORS)]


def own_name(wrapped: str) -> str:
    """Return a parameter's name in the workload's model, from its name under any wrappers."""
    return wrapped.replace("_fsdp_wrapped_module.", "").split("workload_model.", 1)[-1]
