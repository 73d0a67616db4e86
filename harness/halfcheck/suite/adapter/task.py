"""A workload, and the one module that strategies see of it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfcheck.errors import BadInput
from halfcheck.suite.adapter.batches import unpack
from halfcheck.suite.adapter.placement import keep_dropout_out_of_cudnn, on_the_gpu
from halfcheck.tape import randomness

WRAPPERS = r"_(fsdp|checkpoint)_wrapped_module\."
EXTRAS = "halfcheck"  # the keyword that carries a micro-batch's seed and gain to a bare model


@dataclass
class Workload:
    """A model with its data and its loss, as a `--workload` function returns them."""

    model: nn.Module
    batches: Iterable[Any]
    """Tensors, tuples or dicts. They are dealt out to the ranks, and reused when they run out."""
    loss: Callable[[Any, Any], torch.Tensor]
    """Called as `loss(model, batch)`; returns a scalar."""
    optimizer: torch.optim.Optimizer | None = None
    """A torch optimizer over the model's parameters. Only its class and its settings are read."""


@dataclass
class SplitWorkload(Workload):
    """A workload whose loss has a second term, which calls a submodule directly."""

    side: Callable[[Any, Any], torch.Tensor] | None = None


class Task(nn.Module):
    """A workload's model and loss as one module, so that every framework wraps the same thing."""

    def __init__(self, workload: Workload, from_user: bool = False) -> None:
        """`from_user` says that the workload is a user's, which may not have been written for a GPU."""
        super().__init__()
        self.from_user = from_user
        self.workload_model = workload.model
        self._loss = workload.loss
        self._side = workload.side if isinstance(workload, SplitWorkload) else None
        self._generators = _own_generators(workload)
        self.user_optimizer = workload.optimizer
        keep_dropout_out_of_cudnn(workload.model)

    @property
    def model(self) -> nn.Module:
        return self.workload_model

    def loss_of(self, data: Any) -> torch.Tensor:
        on_gpu = self.from_user and any(weight.is_cuda for weight in self.parameters())
        with on_the_gpu() if on_gpu else nullcontext():
            return self._loss(self.workload_model, unpack(data))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        # The gain and the seed are Python numbers, which no framework casts.
        with randomness.seeded(batch.get("seed", 0), self._generators):
            loss = self.loss_of(batch["data"])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {[*loss.shape]}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise BadInput(f"loss(model, batch) gave {got}; it must give a scalar tensor with a gradient")
        loss = loss.float().squeeze() * batch["gain"]
        if self._side and not batch.get("without_side"):
            return loss + self.side_loss(batch)
        return loss

    def loss_of_output(self, output: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
        """Return the loss as `forward` would, where the model's output is there already."""
        return self._loss(lambda _: output, unpack(batch["data"])).float() * batch["gain"]

    def side_loss(self, batch: dict[str, Any]) -> torch.Tensor:
        assert self._side
        return self._side(self.workload_model, batch["data"]) * batch["gain"]

    def bare_model(self) -> nn.Module:
        """Return the model alone, with hooks that seed its passes and multiply its loss as `forward` would."""
        stack = ExitStack()
        extras: dict[str, Any] = {}

        def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            extras.update(kwargs[EXTRAS])
            stack.enter_context(randomness.seeded(extras["seed"], self._generators))
            return args, {key: value for key, value in kwargs.items() if key != EXTRAS}

        def after(_: nn.Module, __: Any, output: Any) -> None:
            stack.close()
            gain = extras["gain"]
            if gain != 1 and "loss" in output:
                output["loss"] = output["loss"] * gain
            elif gain != 1 and torch.is_grad_enabled():  # the framework has kept the labels for a loss of its own
                output["logits"].register_hook(lambda gradient: gradient * gain)

        self.model.register_forward_pre_hook(before, with_kwargs=True)
        self.model.register_forward_hook(after)
        return self.model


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
    return re.sub(WRAPPERS, "", wrapped).split("workload_model.", 1)[-1]
