"""Hands a replay each weight in fp32 when it is needed, and hands on each gradient as soon as it is complete."""

import copy
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from halfcheck.spec.precision import HALF
from halfcheck.tape.tape import Layout
from halfcheck.tensors import room, store
from halfcheck.tensors.store import LazyTensor

Sink = Callable[[str, torch.Tensor], None]  # takes a weight's name and its gradient, which it must not change
Recipe = Callable[[], torch.Tensor]
Save = Callable[[torch.Tensor, Recipe], Recipe]  # returns what the graph keeps in place of a tensor and its recipe
SHAKE = 2.0**-6  # of a weight's typical element: above the rounding of half precision, and far below its size
MOST_TURNOVER = 2**26  # bytes of weights and gradients, after which the holes that they have left are handed back


class ReplayWeights:
    """Autograd would keep each fp32 copy until the backward pass. Of a large one, it gets only the recipe."""

    def __init__(
        self,
        kept: Mapping[str, LazyTensor | Recipe],
        trainable: Collection[str],
        sink: Sink,
        device: torch.device | None = None,
    ) -> None:
        self._kept, self._trainable, self._sink, self._device = kept, trainable, sink, device
        self._anchor = torch.zeros((), requires_grad=True)
        self._recipes: weakref.WeakKeyDictionary[Any, Recipe] = weakref.WeakKeyDictionary()
        self._seed: int | None = None
        self._turnover = 0

    def shaken(self, seed: int) -> "ReplayWeights":
        """Return these weights with a little seeded noise on the trainable ones."""
        shaken = copy.copy(self)
        shaken._seed = seed
        return shaken

    def use(self, name: str) -> torch.Tensor:
        recipe = partial(_widened, self._kept[name], self._device)
        if name not in self._trainable:
            return self.made_by(recipe)
        if self._seed is not None:
            recipe = partial(_shaken, recipe, zlib.crc32(name.encode(), self._seed))
        return _Use.apply(self._anchor, partial(self.made_by, recipe), partial(self._hand_on, name))

    def made_by(self, recipe: Recipe) -> torch.Tensor:
        tensor = recipe()
        if tensor.layout == torch.strided and store.is_large(tensor.nbytes):
            self._recipes[tensor.untyped_storage()] = recipe
            self._count(tensor)
        return tensor

    def note_cast(self, source: torch.Tensor, result: torch.Tensor, dtype: torch.dtype) -> None:
        """Note that `result` holds the values of a weight, or of a view of one, as this dtype would."""
        if self._recipe_of(source):
            recipe = partial(_cast, self.recipe_for(source), dtype, result.stride())
            self._recipes[result.untyped_storage()] = recipe

    def holds(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor lies in the memory of a large weight."""
        return self._recipe_of(tensor) is not None

    def note_write(self, tensor: torch.Tensor) -> None:
        if self._recipe_of(tensor):
            del self._recipes[tensor.untyped_storage()]

    def saving(self, save: Save | None) -> AbstractContextManager[Any]:
        """Return the context in which to run an operator. `save` is given each tensor that the operator saves."""
        if not (self._recipes or save):
            return nullcontext()

        def pack(tensor: torch.Tensor) -> Recipe:
            recipe = self.recipe_for(tensor)
            return save(tensor, recipe) if save else recipe

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda recipe: recipe())

    def recipe_for(self, tensor: torch.Tensor) -> Recipe:
        """Return a function that gives this tensor. It holds no memory if the tensor is a large weight."""
        if not (recipe := self._recipe_of(tensor)):
            return tensor.detach().detach
        layout = Layout.of(tensor)
        return lambda: recipe().as_strided(*layout)

    def _hand_on(self, name: str, gradient: torch.Tensor) -> None:
        self._sink(name, gradient)
        self._count(gradient)

    def _count(self, passing: torch.Tensor) -> None:
        self._turnover += passing.nbytes if passing.is_cpu else 0
        if self._turnover > MOST_TURNOVER:
            self._turnover = 0
            room.return_freed_memory()

    def _recipe_of(self, tensor: torch.Tensor) -> Recipe | None:
        return self._recipes.get(tensor.untyped_storage()) if self._recipes and tensor.layout == torch.strided else None


class _Use(torch.autograd.Function):
    """Unlike a leaf, the result is not kept alive by the graph, and nor is its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, recipe: Recipe, sink: Callable[[torch.Tensor], None]) -> torch.Tensor:
        ctx.sink = sink
        ctx.set_materialize_grads(False)
        return recipe()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            ctx.sink(gradient.to_dense())
        return None, None, None


def _widened(kept: LazyTensor | Recipe, device: torch.device | None) -> torch.Tensor:
    tensor = (kept() if callable(kept) else store.load(kept)).detach().to(device)
    return tensor.float() if tensor.dtype in HALF else tensor


def _shaken(source: Recipe, seed: int) -> torch.Tensor:
    values = source()
    size = float(values.abs().square().mean().sqrt()) or SHAKE
    noise = torch.randn(values.shape, dtype=values.dtype, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values + SHAKE * size * noise.to(values.device)


def _cast(source: Recipe, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    values = source()
    return values.new_empty_strided(values.shape, strides).copy_(values.to(dtype))
