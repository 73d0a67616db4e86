"""Follows the tensors that are not on the tape, and knows what each was computed from.

To the tape, such a tensor is a constant. It may still be a cached gradient that holds the loss scale, a term of the
loss that has lost its gradient, or a dropout mask. Origins are kept by storage, so views share theirs.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.tape.schemas import name_of_operator

REARRANGING = {"_to_copy", "cat", "clone", "copy", "gather", "index", "index_select", "neg", "repeat", "stack"}


@dataclass(frozen=True)
class Carried:
    """The factors that a tensor holds since it is a multiple of a loss scale, or of a gradient from an earlier pass."""

    scale: float = 1.0
    factor: float = 1.0
    """The product of the frameworks' factors, without the scale."""
    source: Any = None
    """The `TapedPass` that computed the gradient."""


@dataclass(frozen=True)
class Origin:
    """What a tensor was computed from."""

    weights: bool = False
    scale: bool = False
    """It depends on a loss scale, in whatever way."""
    carried: Carried | None = None
    dropout: bool = False
    gathered_at: str | None = None
    """It holds results of other ranks, which were gathered at this line without a gradient."""
    gradient_of: torch.Tensor | None = None
    """It is the very gradient of this input or cached result."""


@dataclass(eq=False)
class Access:
    """What the script's own operators have done to a tensor."""

    was_read: bool = False
    written_at: str | None = None


class Dataflow:
    """Gives the results of each operator that is not taped an `Origin`, and notes accesses to watched tensors."""

    def __init__(self) -> None:
        self.scale_was_read = False
        """The script has looked at a loss scale, so any of its numbers may be derived from that."""
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._accesses: weakref.WeakKeyDictionary[Any, Access] = weakref.WeakKeyDictionary()
        self._scales: weakref.WeakSet[Any] = weakref.WeakSet()

    def origin(self, tensor: Any) -> Origin | None:
        storage = _storage(tensor)
        return None if storage is None else self._origins.get(storage)

    def mark_gradient(self, gradient: torch.Tensor | None, carried: Carried, of: Any = None) -> None:
        is_laid_out_alike = (
            gradient is not None and _is_dense(of) and _is_dense(gradient) and not gradient.storage_offset()
        )
        cached = of.detach() if is_laid_out_alike and not isinstance(of, torch.nn.Parameter) else None
        self._mark([gradient], Origin(weights=True, scale=carried.scale != 1, carried=carried, gradient_of=cached))

    def mark_gathered(self, tensors: Iterable[Any]) -> None:
        self._mark(tensors, Origin(weights=True, gathered_at=callers.source_line()))

    def mark_scale(self, tensor: torch.Tensor) -> None:
        """Mark the tensor in which a scaler keeps its scale."""
        self.mark_scaled(tensor, float(tensor))
        self._scales.add(_storage(tensor))

    def mark_scaled(self, tensor: torch.Tensor, scale: float) -> None:
        self._mark([tensor], Origin(scale=scale != 1, carried=Carried(scale)))

    def watch(self, tensor: torch.Tensor | None, access: Access) -> None:
        if (storage := _storage(tensor)) is not None:
            self._accesses[storage] = access

    def note_access(self, operator: Any, tensors: Sequence[torch.Tensor], written: Iterable[Any]) -> None:
        if operator.is_view or name_of_operator(operator) in ("zero", "_foreach_zero"):
            return
        targets = {_storage(tensor) for tensor in written}
        for storage in filter(None, map(_storage, tensors)):
            if storage in self._scales and not callers.is_within(callers.calling_module(), callers.LIBRARIES):
                self.scale_was_read = True
            if access := self._accesses.get(storage):
                if storage in targets:
                    access.written_at = callers.source_line()
                else:
                    access.was_read = True

    def note_results(
        self, operator: Any, args: Sequence[Any], tensors: Sequence[Any], results: Iterable[Any], reads_tape: bool
    ) -> None:
        """`tensors` are those among the arguments. `reads_tape` says whether one is a weight or was taped."""
        name = name_of_operator(operator)
        if name == "bernoulli" and len(tensors) == 1 and tensors[0] is next(iter(results), None):
            self._mark(results, Origin(dropout=True))
            return
        origins = [origin for origin in map(self.origin, tensors) if origin]
        if (operator.is_view and origins) or not (origins or reads_tape):
            return
        origin = Origin(
            weights=reads_tape or any(each.weights for each in origins),
            scale=any(each.scale for each in origins),
            carried=self._carried(name, args, origins),
            gathered_at=next((each.gathered_at for each in origins if each.gathered_at), None),
            dropout=len(origins) == len(tensors) and all(each.dropout for each in origins),
        )
        self._mark(results, origin)

    def _carried(self, name: str, args: Sequence[Any], origins: list[Origin]) -> Carried | None:
        """Return what an operator's result carries, if it is a multiple of what its arguments do."""
        carried = [each.carried for each in origins if each.carried]
        if not carried or any(each.scale and not each.carried for each in origins):
            return None
        first = next((each for each in carried if each.source), carried[0])
        if name in REARRANGING:
            return first if all(each.scale == first.scale for each in carried) else None
        if name not in ("mul", "div", "reciprocal"):
            return None
        scales = [self._scale_in(argument, first.scale) for argument in args[:2]]
        if name != "mul":
            scales[-1] = 1 / scales[-1]
        return replace(first, scale=math.prod(scales))

    def _scale_in(self, argument: Any, scale: float) -> float:
        """Return the power of the loss scale that a factor holds. A number is known by its value."""
        if isinstance(argument, float) and self.scale_was_read:
            return next((power for power in (scale, 1 / scale) if math.isclose(argument, power)), 1.0)
        origin = self.origin(argument)
        return origin.carried.scale if origin and origin.carried else 1.0

    def _mark(self, tensors: Iterable[Any], origin: Origin) -> None:
        for storage in filter(None, map(_storage, tensors)):
            self._origins[storage] = origin


def cache_error(origin: Origin, gradient: torch.Tensor, result: torch.Tensor) -> float:
    """Return how far a result that meets a part of a cached gradient is from the same part of the cached result."""
    cached = origin.gradient_of
    if cached is None or gradient.shape != result.shape or gradient.numel() < 2:
        return 0.0
    part = cached.as_strided(gradient.shape, gradient.stride(), cached.storage_offset() + gradient.storage_offset())
    with torch.no_grad():
        return float((result.float() - part.float()).norm() / part.float().norm().clamp(min=1e-30))


def _is_dense(tensor: Any) -> bool:
    return _storage(tensor) is not None and tensor.is_contiguous()


def _storage(tensor: Any) -> Any:
    """Return what identifies the memory of a tensor, or None if it has none."""
    if not isinstance(tensor, torch.Tensor):
        return None
    tensor = torch_internals.local_tensor(tensor)
    if not is_plain(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return None
    return tensor.untyped_storage()


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor can be taped: it has memory, and is no subclass with operators of its own."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_meta or tensor.is_nested:
        return False
    return tensor.layout != torch.strided or not tensor.numel() or tensor.untyped_storage().nbytes() > 0
