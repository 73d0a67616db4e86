"""Builds a case's optimizer, also of a class that only the workload knows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.spec.scenario import Optim
from halfcheck.suite.recording.records import RECEIVED

STATE_SHOWS_GRADIENT = ("sgd", "adam", "adamw")  # the applied gradient can be read back from their state
PLAIN = (bool, int, float, str)


def build(settings: Optim, parameters: dict[str, torch.Tensor], user_optimizer: Optimizer | None) -> Optimizer:
    """Return a new optimizer over these parameters. `user_optimizer` is the workload's own, if it has one."""
    if settings.kind != "other":
        return settings.build(parameters)
    assert user_optimizer
    filled = [group for group in user_optimizer.param_groups if any(x.requires_grad for x in group["params"])]
    groups = [
        {key: value for key, value in theirs.items() if key != "initial_lr"}
        | {"params": [parameters[name] for name in names], "lr": own.lr}
        for theirs, (own, names) in zip(filled, settings.split(parameters), strict=True)
    ]
    attributes = {
        key: value for key, value in vars(user_optimizer).items() if isinstance(value, PLAIN) and key[0] != "_"
    }
    accepted = inspect.signature(type(user_optimizer)).parameters
    arguments = {key: value for key, value in (attributes | user_optimizer.defaults).items() if key in accepted}
    kind: Any = type(user_optimizer)
    optimizer = kind(groups, **arguments)
    vars(optimizer).update(attributes)
    return optimizer


def keep_received(optimizer: Optimizer) -> None:
    """Have each step leave the gradient that it was given in its state, which adapters gather with the moments."""
    received: dict[torch.Tensor, torch.Tensor] = {}

    def note() -> None:
        scale = torch_internals.fused_loss_scale(optimizer)  # a fused kernel unscales by itself
        for weight in (x for group in optimizer.param_groups for x in group["params"] if x.grad is not None):
            received[weight] = weight.grad.detach().to_dense().clone() if scale is None else weight.grad / scale

    def noting(closure: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            loss = closure()
            note()
            return loss

        return call

    def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Optimizers take an empty state for the sign of a first step.
        for weight in (x for group in optimizer.param_groups for x in group["params"] if x in optimizer.state):
            optimizer.state[weight].pop(RECEIVED, None)
        if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):
            return args[:1], kwargs | {"closure": noting(closure)}
        note()
        return args, kwargs

    def after(*_: Any) -> None:
        while received:
            weight, gradient = received.popitem()
            optimizer.state[weight][RECEIVED] = gradient

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
