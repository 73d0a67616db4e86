"""What `halfcheck run` knows about PyTorch's two FSDPs."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils.weak import WeakIdKeyDictionary

from halfcheck import Framework, Piece, Watch


class Fsdp(Framework):
    plumbing = ("torch.distributed.fsdp", "torch.distributed._composable")

    def attach(self, watch: Watch, module: Any) -> None:
        self._watch = watch
        self._handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._originals = WeakIdKeyDictionary()
        self._gathered = WeakIdKeyDictionary()

        def flatten(original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> None:
            watch.saw("fsdp1", "FSDP1")
            original(handle, *args, **kwargs)
            self._handles.add(handle)

        def gather(original: Callable[..., Any], param: Any) -> None:
            watch.saw("fsdp2", "FSDP2")
            original(param)
            self._gathered[param._unsharded_param] = weakref.ref(param)

        def clip(original: Callable[..., Any], model: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            return watch.clipping(max_norm, partial(original, model, max_norm, *args, **kwargs))

        def divide(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
            watch.doubt("the script sets FSDP2's divisor, so that it no longer takes the mean over the ranks")
            original(model, *args, **kwargs)

        for name in vars(module.FSDPModule).keys() & {"set_gradient_divide_factor", "set_reduce_scatter_divide_factor"}:
            watch.wrap(module.FSDPModule, name, divide)
        watch.wrap(FlatParamHandle, "__init__", flatten)
        watch.wrap(FSDPParam, "init_unsharded_param", gather)
        watch.wrap(module.FullyShardedDataParallel, "clip_grad_norm_", clip)

    def pieces(self, tensor: torch.Tensor) -> list[Piece] | None:
        if isinstance(tensor, DTensor):
            return [self._shard(tensor)]
        if tensor in self._gathered:
            return [Piece.whole(self._gathered[tensor]().sharded_param, tensor.shape)]
        if isinstance(tensor, FlatParameter):
            return list(_shards(tensor) if tensor.numel() == tensor._sharded_size.numel() else _wholes(tensor))
        if tensor not in self._originals:
            self._originals[tensor] = None
            for flat in (handle.flat_param for handle in self._handles):
                for original, piece in zip(flat._params or (), _shards(flat), strict=False):
                    self._originals[original] = [Piece(piece.weight, piece.shape, piece.start, 0, piece.length)]
        return self._originals[tensor]

    def is_transient(self, weight: torch.Tensor) -> bool:
        return self.pieces(weight) is not None

    def _shard(self, tensor: DTensor) -> Piece:
        shape, corner = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        if shape[0] and tuple(shape[1:]) != tensor.shape[1:] or sum(x.is_shard() for x in tensor.placements) > 1:
            self._watch.cannot_follow("a weight is split by more than its rows; only data parallelism is followed")
        return Piece(tensor, tensor.shape, corner[0] * tensor.shape[1:].numel(), 0, torch.Size(shape).numel())


def _weights(flat: Any) -> Iterator[tuple[tuple[Any, str], torch.Size]]:
    return zip(((info.module, info.param_name) for info in flat._param_infos), flat._shapes, strict=True)


def _wholes(flat: Any) -> Iterator[Piece]:
    starts = zip(accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False)
    offsets = (start for start, is_padding in starts if not is_padding)
    return (Piece.whole(*weight, offset) for weight, offset in zip(_weights(flat), offsets, strict=True))


def _shards(flat: Any) -> Iterator[Piece]:
    for weight, info in zip(_weights(flat), flat._shard_param_infos, strict=True):
        yield Piece(*weight, info.intra_param_start_idx or 0, info.offset_in_shard or 0, info.numel_in_shard or 0)
