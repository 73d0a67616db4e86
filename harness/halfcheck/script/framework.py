"""The interface through which `halfcheck run` learns about a framework. docs/adapters.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch

from halfcheck.record.step import ScalerState
from halfcheck.spec.objective import Promise
from halfcheck.spec.scenario import Optim


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of one weight's elements within some tensor. Both are counted as if flattened."""

    weight: Hashable
    """The model's parameter or, if the framework has taken that away, its module and its attribute's name."""
    shape: torch.Size
    """The shape of the whole weight."""
    start: int
    """Where the run begins in the weight."""
    offset: int
    """Where it begins in the tensor."""
    length: int

    @classmethod
    def whole(cls, weight: Hashable, shape: torch.Size, offset: int = 0) -> "Piece":
        return cls(weight, shape, 0, offset, shape.numel())

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1)[self.offset : self.offset + self.length]


class LossScaler(ABC):
    @abstractmethod
    def read(self) -> ScalerState:
        """Return the scaler's state now."""

    @abstractmethod
    def hastened(self) -> AbstractContextManager[None]:
        """Return a context in which an optimizer step without overflow makes the scale grow.

        An engine should not clip in it, since that would hide a wrong factor.
        """


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The present state of a wrapper that collects, unscales, clips and clears an optimizer's gradients itself."""

    masters: Mapping[torch.Tensor, list[Piece]]
    """Each tensor that the optimizer updates on this rank. A weight that lies on other ranks has an empty piece."""
    promise: Promise
    scaler: LossScaler | torch.amp.GradScaler | None = None
    clip_norm: float | None = None
    grad_norm: Callable[[], float | None] = lambda: None
    """Returns the norm before clipping that it reports for the last step."""
    loaded: bool = False
    """It has loaded a checkpoint."""
    not_loaded: list[str] = field(default_factory=list)
    """The weights that this left with other values than the checkpoint holds."""
    peak_rates: list[float] = field(default_factory=list)
    """The learning rates of the groups, if its scheduler promises to keep them in this proportion."""


class Watch(Protocol):
    """What a framework's wrappers can tell halfcheck."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method. The wrapper is called with the original, and then with its arguments."""

    def saw(self, name: str, words: str, precision: str | None = None) -> None:
        """Note that the script uses this strategy, and the half precision that was asked of it."""

    def promising(self, promise: Promise) -> AbstractContextManager[None]:
        """Return a context in which the framework's backward passes are under this promise. The outermost holds."""

    def stepping(self, optimizer: Any, skipped: Callable[[], bool] | None = None) -> AbstractContextManager[None]:
        """Return a context around all of one step. Afterwards, `skipped` gives the framework's word on it."""

    def clipping(self, limit: float, clip: Callable[[], Any]) -> Any:
        """Call a function that clips the gradients by their norm, and return that norm."""

    def rounded(self, name: str, buffer: torch.Tensor) -> None:
        """Note a buffer that has lost bits to the framework, which nobody asked for."""

    def doubt(self, reason: str) -> None:
        """Note something that may change a gradient by right. A wrong one then gives no verdict."""

    def cannot_follow(self, reason: str) -> NoReturn:
        """End the run without a verdict."""


class Framework:
    """Register a subclass in the entry-point group halfcheck.frameworks, under the name of the module that it wraps.

    It is made as soon as a script has imported that module.
    """

    packages: tuple[str, ...] = ()
    """The distributions whose versions the report gives."""
    plumbing: tuple[str, ...] = ()
    """The modules and packages whose hooks, autograd functions and loss factors are no part of the objective."""

    def attach(self, watch: Watch, module: Any) -> None:
        """Wrap the framework's functions. `module` is the one that the entry point names."""

    def pieces(self, tensor: torch.Tensor) -> list[Piece] | None:
        """Say which weights a flat, gathered or sharded tensor of this framework holds. None for any other."""
        return None

    def is_transient(self, weight: torch.Tensor) -> bool:
        """Tell whether the framework frees this frozen weight after its use, so that a tape needs a copy of it."""
        return False

    def engine(self, optimizer: torch.optim.Optimizer) -> Engine | None:
        """Describe the wrapper around this optimizer, if it is one of this framework's."""
        return None

    def settings(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Optim | None:
        """Give a group of one of the framework's own optimizers in torch's terms."""
        return None

    def state(self, optimizer: torch.optim.Optimizer, master: torch.Tensor) -> Mapping[str, Any] | None:
        """Give the state of one of the framework's own optimizers, if it is not kept as torch would."""
        return None

    def gradient_factor(self, optimizer: torch.optim.Optimizer, kwargs: dict[str, Any]) -> float | None:
        """Give the factor that one of its optimizers puts on the gradients in a `step` with these arguments."""
        return None

    def orthogonalizes(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
        """Tell whether the framework promises Muon's update for this group."""
        return False
