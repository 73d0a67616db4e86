"""Injects an overflow into a backward pass, so that the judge can see whether every rank skips the step."""

import math

import torch
from torch.utils.hooks import RemovableHandle

from halfcheck.record.loop import OVERFLOWS
from halfcheck.script.probe.distributed import rank, world_size
from halfcheck.script.probe.optimizers import OptimizerView
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.shards import weight_shapes
from halfcheck.tensors.values import own_part


def inject_if_due(taped: TapedPass, view: OptimizerView) -> RemovableHandle | None:
    """If the judge has ordered an overflow for this optimizer, add a hook that makes one gradient element infinite.

    Only the last rank gets the overflow, so the others have to learn of it. The pass must come from the same calls as
    one that counted in the optimizer's last step, since the script may discard the gradient of any other.
    """
    tracked = view.tracked
    if tracked.provoke not in OVERFLOWS or tracked.has_injected_inf:
        return None
    if taped.call_stack not in tracked.last_call_stacks or rank() != world_size() - 1:
        return None
    owned = weight_shapes(view.params)
    candidates = [
        (leaf, shard)
        for leaf in taped.leaves.values()
        for shard in leaf.shards
        if shard.length and shard.weight in owned
    ]
    if not candidates:
        return None
    leaf, shard = next((each for each in candidates if each[1].weight is tracked.target), candidates[-1])

    def make_infinite(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.is_sparse:
            return gradient
        taped.injected_into = shard.weight
        tracked.has_injected_inf = True
        overflowed = gradient.contiguous().clone()
        own_part(overflowed).view(-1)[shard.offset] = math.nan if tracked.provoke == "nan" else math.inf
        return overflowed

    return leaf.tensor.register_hook(make_infinite)
