"""Maps the tensors that an optimizer updates to the weights of the model."""

from collections.abc import Hashable, Iterable

import torch

from halfcheck.script.framework import Shard

# A weight of the model, as `Shard.weight` identifies it.
Weight = Hashable
# Each tensor that an optimizer updates on this rank, with the shards of weights that it holds. In plain PyTorch, the
# tensor is the weight, and has one shard that covers all of it.
OwnedParams = dict[torch.Tensor, list[Shard]]


def weights_of(shards: Iterable[Shard]) -> set[Weight]:
    return {shard.weight for shard in shards}


def weight_shapes(params: OwnedParams) -> dict[Weight, torch.Size]:
    """Return each weight of which these tensors hold a shard, with the shape of the whole weight."""
    return {shard.weight: shard.shape for shards in params.values() for shard in shards}
