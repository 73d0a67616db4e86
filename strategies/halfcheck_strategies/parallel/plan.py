"""The plan by which DTensor shares out a built-in model among the ranks of a mesh.

Every weight becomes a DTensor, since torch's clipping and its fast optimizers take no mix of those and plain tensors.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from halfcheck import Scenario
from halfcheck.suite.catalog.workloads import language
from halfcheck_strategies.common import layers

SEQUENCE = Shard(1)


def refuses(scenario: Scenario) -> str | None:
    if "compile" in scenario.needs:
        return "torch has no parallel style for the block of the compiled models"
    if scenario.clip_value and scenario.workload in language.WORKLOADS:
        return "DTensor cannot clip by value the partial gradient of a sequence-parallel norm"
    return layers.refuses_sharing(scenario)


def apply(model: nn.Module, mesh: DeviceMesh, copies_first: bool = False) -> None:
    """Share out each layer with weights. With `copies_first`, every rank keeps the first one whole."""
    ties = list(_ties(model))
    for index, (module, styles) in enumerate(list(_styles(model, mesh.size()))):
        if not styles or (copies_first and index == 0):
            distribute_module(module, mesh, input_fn=_as_copies, output_fn=_as_plain_tensor)
            continue
        for style in styles:
            parallelize_module(module, mesh, style)
    for module, holder, key in ties:  # each style has made a new parameter
        setattr(module, key, getattr(holder, key))


def _ties(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, str]]:
    """Yield each module that shares a weight with an earlier one, with that one and the weight's name."""
    holders: dict[torch.Tensor, nn.Module] = {}
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            if holders.setdefault(weight, module) is not module:
                yield module, holders[weight], key


def _styles(model: nn.Module, ranks: int) -> Iterator[tuple[nn.Module, list[ParallelStyle]]]:
    """Yield each layer of a built-in model with its styles. One without any stays whole on every rank."""
    paired: set[nn.Module] = set()
    for module in model.modules():
        if layers.is_mlp(module):
            first, _, last = module.children()
            paired |= {first, last}
            yield first, [ColwiseParallel(use_local_output=False)]  # a plain shard would not say that it is uneven
            yield last, [RowwiseParallel()]
        elif isinstance(module, nn.Embedding):
            has_rows_for_all = len(module.weight.chunk(ranks)) == ranks  # DTensor cannot look into an empty shard
            yield module, [RowwiseParallel(input_layouts=Replicate())] if has_rows_for_all else []
        elif isinstance(module, nn.Linear):
            if module not in paired:
                yield module, _along_the_longer_side(module, ranks)
        elif list(module.parameters(recurse=False)):  # these models have no other layers with weights than norms
            enters = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=SEQUENCE)
            leaves = PrepareModuleOutput(output_layouts=SEQUENCE, desired_output_layouts=Replicate())
            yield module, [enters, SequenceParallel(), leaves]


def _along_the_longer_side(linear: nn.Linear, ranks: int) -> list[ParallelStyle]:
    if max(linear.in_features, linear.out_features) < ranks:  # DTensor cannot update such shards in place
        return []
    if linear.in_features > linear.out_features:
        return [RowwiseParallel(input_layouts=Replicate())]
    return [ColwiseParallel(output_layouts=Replicate())]


def _as_copies(_: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
    return DTensor.from_local(inputs[0], mesh, [Replicate()])


def _as_plain_tensor(_: nn.Module, output: Any, __: DeviceMesh) -> Any:
    return output.full_tensor()
