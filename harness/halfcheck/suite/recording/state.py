"""What a strategy reports after each optimizer step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(kw_only=True)
class State:
    """Tensors are whole (unsharded), and stand under the names that `Job.parameters` gives.

    The two mappings are read once, name by name and in one order on all ranks, so they may gather on demand.
    """

    masters: Mapping[str, torch.Tensor]
    """The values that the optimizer updates."""
    optimizer: Mapping[str, Mapping[str, Any]]
    """Each parameter's state under torch's keys, such as exp_avg and step. Entries under any other key count too."""
    lrs: list[float]
    """The learning rate of each group for the next step."""
    scale: float | None = None
    """The loss scale for the next step."""
    skipped: bool | None = None
    """Whether the framework says that it skipped this step. None if it has no way to say."""
    grad_norm: float | None = None
    """The norm before clipping, if the framework reports one."""
    exported: Mapping[str, torch.Tensor] | None = None
    """Straight after loading a checkpoint, the fp32 weights as the framework hands them to its users."""
    optimizers: Sequence[torch.optim.Optimizer] = ()
    """The torch optimizers themselves, whose `param_groups` and other shared state are then compared too."""

    @classmethod
    def of(
        cls,
        masters: Mapping[str, torch.Tensor],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        **reported: Any,
    ) -> "State":
        """Return the state of a torch optimizer, or of several, whose parameters are `masters`, unsharded."""
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        slots = {master: own for each in optimizers for master, own in each.state.items()}
        return cls(
            masters=masters,
            optimizer={name: slots.get(master, {}) for name, master in masters.items()},
            lrs=[group["lr"] for each in optimizers for group in each.param_groups],
            optimizers=optimizers,
            **reported,
        )
