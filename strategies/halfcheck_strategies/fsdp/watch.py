"""What `halfcheck run` knows about PyTorch's two FSDPs.

Many libraries import `torch.distributed.fsdp` without sharding anything. So a private name that this release of torch
lacks ends the run only when the script comes to use the FSDP that needs it.
"""

import pkgutil
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from halfcheck import Framework, Shard, Watch
from halfcheck_strategies.fsdp.state import gathered_shards, local_shards, row_shard

FLAT_PARAMETER = "torch.distributed.fsdp._flat_param.FlatParameter"
FLAT_HANDLE = "torch.distributed.fsdp._flat_param.FlatParamHandle"
FSDP2_PARAMETER = "torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam"
LOCAL_SHAPE = "torch.distributed.tensor._utils.compute_local_shape_and_global_offset"
# The second is the earlier name of the first.
DIVISOR_SETTERS = ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor")

# Through these methods of either FSDP, a script has its own code reduce the gradients.
REDUCTION_SETTERS = ("register_comm_hook", "set_all_reduce_hook", "set_custom_reduce_scatter")


class FsdpWatcher(Framework):
    """Maps FSDP1's flat parameters, and FSDP2's sharded and gathered ones, to the weights of the model."""

    plumbing = ("torch.distributed.fsdp", "torch.distributed._composable")

    def attach(self, watch: Watch, module: Any) -> None:
        self._watch = watch
        self._flat_parameter_class = _find(FLAT_PARAMETER)
        self._local_shape_and_offset = _find(LOCAL_SHAPE)
        self._flat_handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._original_shards = WeakIdKeyDictionary()  # under FSDP1's use_orig_params; None for any other tensor
        self._gathered = WeakIdKeyDictionary()  # each of FSDP2's gathered weights, with its FSDPParam
        self._divisors: weakref.WeakKeyDictionary[nn.Module, float | None] = weakref.WeakKeyDictionary()
        self._unit_class = getattr(module, "FSDPModule", ())
        self._attach_fsdp1(module)
        self._attach_fsdp2(module)
        for owner in (getattr(module, "FullyShardedDataParallel", None), self._unit_class):
            for name in REDUCTION_SETTERS:
                if hasattr(owner, name):
                    watch.wrap(owner, name, self._set_reduction)

    def pieces(self, tensor: torch.Tensor) -> list[Shard] | None:
        if tensor in self._gathered:
            return [Shard.whole(self._gathered[tensor]().sharded_param, tensor.shape)]
        if isinstance(tensor, DTensor):
            return [self._local_rows(tensor) or Shard.whole(tensor, tensor.shape)]
        if self._flat_parameter_class and isinstance(tensor, self._flat_parameter_class):
            is_sharded = tensor.numel() == tensor._sharded_size.numel()
            return list(local_shards(tensor) if is_sharded else gathered_shards(tensor))
        if tensor not in self._original_shards:
            self._original_shards[tensor] = None
            for handle in self._flat_handles:
                flat = handle.flat_param
                for original, shard in zip(flat._params or (), local_shards(flat), strict=False):
                    self._original_shards[original] = [replace(shard, offset=0)]
        return self._original_shards[tensor]

    def is_transient(self, weight: torch.Tensor) -> bool:
        return self.pieces(weight) is not None

    def rank_divisors(self) -> dict[torch.Tensor, float]:
        units = self._divisors.items()
        return {weight: divisor for unit, divisor in units if divisor for weight in self._own_weights(unit)}

    def _set_reduction(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._watch.mark_inconclusive(f"what FSDP's {original.__name__} is given may change gradients")
        return original(*args, **kwargs)

    def _own_weights(self, module: nn.Module) -> Iterator[torch.Tensor]:
        """Yield the weights of one of FSDP2's units, without those of the units inside it."""
        yield from module.parameters(recurse=False)
        for child in module.children():
            if not isinstance(child, self._unit_class):
                yield from self._own_weights(child)

    def _attach_fsdp1(self, module: Any) -> None:
        watch = self._watch

        def flatten(original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> None:
            watch.saw("fsdp1", "FSDP1")
            original(handle, *args, **kwargs)
            self._flat_handles.add(handle)

        def clip(original: Callable[..., Any], model: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            return watch.clipping(max_norm, partial(original, model, max_norm, *args, **kwargs))

        if not hasattr(module, "FullyShardedDataParallel"):  # then no script can use FSDP1 either
            return
        if missing := [name for name in (FLAT_PARAMETER, FLAT_HANDLE) if not _find(name)]:
            self._refuse_calls(module.FullyShardedDataParallel, "__init__", missing[0])
            return
        watch.wrap(_find(FLAT_HANDLE), "__init__", flatten)
        watch.wrap(module.FullyShardedDataParallel, "clip_grad_norm_", clip)

    def _attach_fsdp2(self, module: Any) -> None:
        watch = self._watch

        def gather(original: Callable[..., Any], param: Any) -> None:
            watch.saw("fsdp2", "FSDP2")
            original(param)
            self._gathered[param._unsharded_param] = weakref.ref(param)

        def set_divisor(original: Callable[..., Any], unit: Any, factor: float | None) -> None:
            original(unit, factor)
            self._divisors[unit] = factor

        setters = [name for name in DIVISOR_SETTERS if hasattr(module.FSDPModule, name)]
        if not setters:
            self._refuse_calls(module, "fully_shard", f"torch.distributed.fsdp.FSDPModule.{DIVISOR_SETTERS[0]}")
        elif not _find(f"{FSDP2_PARAMETER}.init_unsharded_param"):
            self._refuse_calls(module, "fully_shard", f"{FSDP2_PARAMETER}.init_unsharded_param")
        else:
            watch.wrap(_find(FSDP2_PARAMETER), "init_unsharded_param", gather)
            for name in setters:
                watch.wrap(module.FSDPModule, name, set_divisor)

    def _refuse_calls(self, owner: Any, name: str, missing: str) -> None:
        """End the run if the script calls this public function, which halfcheck cannot follow without `missing`."""
        self._watch.wrap(owner, name, lambda *args, **kwargs: self._refuse(missing))

    def _refuse(self, missing: str) -> NoReturn:
        self._watch.cannot_follow(
            f"torch {torch.__version__} has no {missing}, which halfcheck needs to follow a sharded model. "
            "Install an earlier release of torch, or a later one of halfcheck"
        )

    def _local_rows(self, tensor: DTensor) -> Shard | None:
        """Return None for any other layout, which halfcheck reads from the DTensor itself."""
        if sum(not placement.is_replicate() for placement in tensor.placements) > 1:
            return None
        if not self._local_shape_and_offset:
            self._refuse(LOCAL_SHAPE)
        shape, offsets = self._local_shape_and_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        return row_shard(tensor, shape, offsets)


def _find(name: str) -> Any:
    """Return the object with this dotted name, or None if this release of torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
