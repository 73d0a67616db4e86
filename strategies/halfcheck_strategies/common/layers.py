"""Takes the built-in models apart for ranks that share them, as users of model parallelism do with their own."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import Any

import torch
from torch import nn

from halfcheck import Policy, Scenario
from halfcheck.suite.catalog import workloads
from halfcheck.suite.catalog.workloads import exact, language, models

# The others have one layer, take more than a tensor, or draw random numbers, which each stage would draw on its own.
CHAINS = frozenset(
    {"ledger", "mlp", "relu", "wide", "two_linears", "slivers", "matrices", "frozen", "unused"}
    | {"transformer", "tied", "llama", "long_llama", "padded", "padded_tied", "experts"}
)
COUNT_THEIR_BATCHES = ("convolution", "buffered")


class Layer(nn.Module):
    """A function of one tensor, with the modules that it calls."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], *modules: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.used = nn.ModuleList(modules)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def refuses_sharing(scenario: Scenario) -> str | None:
    """Return why ranks cannot share this scenario's model, or None if they can."""
    if not workloads.is_built_in(scenario):
        return "the adapter has no plan for sharing out a user's model; `halfcheck run` judges a script that has one"
    if scenario.workload in COUNT_THEIR_BATCHES:
        return "this model's buffers count the batches of one rank, and ranks that share it run those of all"
    return None


def refuses_stages(scenario: Scenario) -> str | None:
    if scenario.workload == "matrices" and scenario.optimizer.groups:
        return "each stage would have the weights of only one parameter group"
    if scenario.workload in CHAINS:
        return None
    return (
        refuses_sharing(scenario)
        or "the adapter cuts into stages only models that are a chain of layers, without dropout"
    )


def for_stages(policy: Policy) -> Policy:
    """Return a policy without evaluation. A pipeline never calls the model, so its passes could not be told apart."""
    return replace(policy, features=policy.features - {"evaluation"})


def input_of(batch: dict[str, Any]) -> torch.Tensor:
    """Return the tensor that the first layer takes."""
    data = batch["data"]
    return data if torch.is_tensor(data) else data[0]


def is_mlp(module: nn.Module) -> bool:
    """Tell whether a module is two linear layers around an activation, which then runs on the shards."""
    if not isinstance(module, nn.Sequential) or len(module) != 3:
        return False
    return isinstance(module[0], nn.Linear) and isinstance(module[1], nn.Tanh | nn.ReLU | nn.GELU)


@singledispatch
def of(model: nn.Module) -> list[nn.Module]:
    """Return at least two layers, each with trainable weights, that compute the model when they are applied in turn."""
    raise NotImplementedError(f"{type(model).__name__} has no chain of layers")


@of.register
def _sequential(model: nn.Sequential) -> list[nn.Module]:
    chain = [nn.Sequential()]
    for module in model:
        if list(module.parameters()) and list(chain[-1].parameters()):
            chain.append(nn.Sequential())
        chain[-1].append(module)
    return [*chain]


@of.register
def _side_by_side(model: exact.ParallelLinears) -> list[nn.Module]:
    """Each layer takes its input from the front of the tensor, and puts its output at the end."""

    def turning(linear: Any, width: int) -> Layer:
        return Layer(lambda x: torch.cat([x[:, width:], linear(x[:, :width])], dim=1), linear)

    first, *rest = (turning(linear, width) for linear, width in zip(model.layers, model.widths, strict=True))
    return [first, nn.Sequential(*rest)]  # so that each stage has a bias, and with it every parameter group


@of.register
def _idle(model: models.Idle) -> list[nn.Module]:
    return [
        nn.Sequential(model.first, nn.Tanh()),
        Layer(lambda x: model.last(model.idle(x) if model.frozen else x), model.idle, model.last),
    ]


@of.register
def _transformer(model: language.Transformer) -> list[nn.Module]:
    return [
        Layer(model.tokens.__call__, model.tokens),
        Layer(model.attend, model.positions, model.norm, model.qkv),
        Layer(model.feed_forward, model.mlp),
        Layer(lambda x: model.head(x).flatten(0, 1), model.head),
    ]


@of.register
def _llama(model: language.Llama) -> list[nn.Module]:
    return [nn.Sequential(model.tokens, *model.blocks), nn.Sequential(model.norm, model.head, nn.Flatten(0, 1))]
