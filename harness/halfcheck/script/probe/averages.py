"""Measures how much of its update a moving average loses if it is kept in half precision.

Each elementwise operator on a tensor of a weight's shape is repeated in fp32 on a sample of the elements. So the exact
result is known however the script spells its formula, in place or not.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from halfcheck.record.rounding import HalfAverage
from halfcheck.script.probe import callers
from halfcheck.script.probe.names import names_by_storage
from halfcheck.spec.precision import HALF, name_of
from halfcheck.tape.schemas import name_of_operator, schema_of

SAMPLE_SIZE = 2**9
TOWARDS = 0.9  # the least cosine between the move of an average and its way to the weight
Formula = Callable[..., torch.Tensor]
FORMULAS: dict[str, Formula] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "lerp")},
    "copy": lambda _, source, *__, **___: source,
    "_to_copy": lambda source, **_: source,
    "clone": lambda source, **_: source,
}


@dataclass(frozen=True)
class Shadow:
    """The sample of one tensor as fp32 would have it, and of the tensors that it was computed from."""

    exact: torch.Tensor
    old: torch.Tensor | None = None
    """A half tensor that is no weight, which may be this one as it was before."""
    weight: torch.Tensor | None = None
    real: torch.Tensor | None = None
    place: str = ""


class AverageWatcher:
    """Is shown the operators that are not taped. `take` returns the updates since it was last called."""

    def __init__(self, is_weight: Callable[[torch.Tensor], bool]) -> None:
        self.shapes: set[torch.Size] = set()
        """Those of the weights."""
        self._is_weight = is_weight
        self._shadows: weakref.WeakKeyDictionary[Any, dict[int, Shadow]] = weakref.WeakKeyDictionary()  # by offset

    def before(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Shadow | None]:
        """Return a shadow for each result of a call that is about to be made."""
        name = name_of_operator(func)
        formula = FORMULAS.get(name.removeprefix("_foreach_"))
        if not formula or "out" in kwargs:
            return []
        if not name.startswith("_foreach_"):
            return [self._shadow(formula, args, kwargs, bool(schema_of(func).written))]
        calls = ([x[index] if isinstance(x, list | tuple) else x for x in args] for index in range(len(args[0])))
        return [self._shadow(formula, each, kwargs, bool(schema_of(func).written)) for each in calls]

    def after(self, shadows: list[Shadow | None], args: Sequence[Any], result: Any) -> None:
        results = args[0] if result is None else result
        for shadow, tensor in zip(shadows, results if isinstance(results, list | tuple) else [results], strict=True):
            if shadow and tensor.is_floating_point():
                if tensor.dtype in HALF and shadow.old is not None and shadow.weight is not None:
                    shadow = replace(shadow, real=_sample(tensor), place=callers.source_line())
                self._shadows.setdefault(tensor.untyped_storage(), {})[int(tensor.storage_offset())] = shadow

    def take(self) -> list[HalfAverage]:
        """Temporary tensors have been freed by now, and their shadows with them."""
        shadows, self._shadows = self._shadows, weakref.WeakKeyDictionary()
        updated = [
            (storage, each) for storage, own in shadows.items() for each in own.values() if each.real is not None
        ]
        names = names_by_storage() if updated else {}
        return [each for storage, shadow in updated for each in _measured(shadow, names.get(id(storage)))]

    def _shadow(self, formula: Formula, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Shadow | None:
        operands = [x for x in args if torch.is_tensor(x) and x.dim()]
        shapes = {x.shape for x in operands}
        if len(shapes) != 1 or not shapes <= self.shapes or (writes and self._is_weight(args[0])):
            return None
        if not all(x.is_floating_point() and x.layout == torch.strided for x in operands):
            return None
        if not any(x.dtype in HALF or self._is_weight(x) or self._known(x) for x in operands):
            return None
        sources = {id(x): self._known(x) or self._first_shadow(x) for x in operands}
        device = sources[id(operands[0])].exact.device
        samples = [sources[id(x)].exact.to(device) if id(x) in sources else x for x in args]
        return Shadow(
            exact=formula(*samples, **kwargs),
            old=next((each.old for each in sources.values() if each.old is not None), None),
            weight=next((each.weight for each in sources.values() if each.weight is not None), None),
        )

    def _known(self, tensor: torch.Tensor) -> Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage(), {}).get(int(tensor.storage_offset()))
        return shadow if shadow and len(shadow.exact) == len(_indices(tensor)) else None

    def _first_shadow(self, tensor: torch.Tensor) -> Shadow:
        sample = _sample(tensor).float()
        if self._is_weight(tensor):
            return Shadow(sample, weight=sample)
        return Shadow(sample, old=sample if tensor.dtype in HALF else None)


def _indices(tensor: torch.Tensor) -> range:
    return range(0, tensor.numel(), max(1, tensor.numel() // SAMPLE_SIZE) | 1)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:: _indices(tensor).step].clone()


def _measured(shadow: Shadow, name: str | None) -> Iterator[HalfAverage]:
    assert shadow.old is not None and shadow.weight is not None and shadow.real is not None
    exact, old, weight, real = (x.cpu() for x in (shadow.exact, shadow.old, shadow.weight, shadow.real))
    sizes, distance = (exact - old).abs(), (weight - old).abs().sum().item()
    due = sizes.sum().item()
    # Other state is computed from the weights too, as the remainder of Kahan's summation is, and does not follow them.
    is_towards_weight = torch.cosine_similarity(exact - old, weight - old, dim=0, eps=0) > TOWARDS
    if 0 < due <= distance and is_towards_weight:
        lost = sizes[real.float() == old].sum().item()
        dtype = name_of(real.dtype)
        yield HalfAverage(name=name or "", place=shadow.place, dtype=dtype, due=due, lost=lost, rate=due / distance)
