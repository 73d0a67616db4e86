"""The interface through which `halfcheck run` learns about a framework. docs/adapters.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch

from halfcheck.record.scaling import ScalerState
from halfcheck.spec.objective import Promise
from halfcheck.spec.scenario import Optim


@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive elements of one of the model's weights, and where they lie in some tensor.

    The tensor may be a flat buffer of many weights, a rank's part of one weight, or the weight itself. Both the weight
    and the tensor are indexed as if flattened.
    """

    weight: Hashable
    """The model's parameter or, if the framework has removed that, the pair of its module and its attribute's name."""
    shape: torch.Size
    """The shape of the whole weight."""
    start: int
    """The index of the first element in the weight."""
    offset: int
    """The index of the first element in the tensor."""
    length: int
    indices: tuple[torch.Tensor, ...] | None = None
    """If the elements are not consecutive, as in a DTensor's columns, their indices along each dimension."""

    @classmethod
    def whole(cls, weight: Hashable, shape: torch.Size, offset: int = 0) -> "Shard":
        """Return the shard that covers all of a weight."""
        return cls(weight, shape, start=0, offset=offset, length=shape.numel())

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this shard's elements of the tensor, or of another that is laid out like it."""
        return tensor.reshape(-1)[self.offset : self.offset + self.length]

    def laid_out(self, elements: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Return consecutive elements of a weight that is zero but for these, and the index of the first."""
        if self.indices is None:
            return elements, self.start
        whole = elements.new_zeros(self.shape)
        whole[torch.meshgrid(*self.indices, indexing="ij")] = elements.view([len(each) for each in self.indices])
        return whole.view(-1), 0


Piece = Shard  # both names are public


class LossScaler(ABC):
    """Gives halfcheck access to a framework's own loss scaler. A `torch.amp.GradScaler` needs none."""

    @abstractmethod
    def read(self) -> ScalerState:
        """Return the scaler's present state."""

    @abstractmethod
    def hastened(self) -> AbstractContextManager[None]:
        """Return a context that forces growth: an optimizer step in it raises the scale unless it overflows.

        An engine should not clip in this context, since clipping would hide a wrong factor on the gradient.
        """


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The present state of a wrapper that accumulates, unscales, clips and clears an optimizer's gradients itself."""

    masters: Mapping[torch.Tensor, list[Shard]]
    """Each tensor that the optimizer updates on this rank. A weight that lies on other ranks has an empty shard."""
    promise: Promise
    """How a loss counts if the script calls `backward` on it directly, and not through the engine."""
    scaler: LossScaler | torch.amp.GradScaler | None = None
    clip_norm: float | None = None
    grad_norm: Callable[[], float | None] = lambda: None
    """Returns the gradient's norm before clipping, as the engine reports it for the last step."""
    loaded: bool = False
    """The engine has loaded a checkpoint."""
    not_loaded: list[str] = field(default_factory=list)
    """The names of the weights that differ from the checkpoint after it was loaded."""
    peak_rates: list[float] = field(default_factory=list)
    """The learning rates of the groups, if the engine's scheduler promises to keep them in this proportion."""


class Watch(Protocol):
    """The object through which a `Framework` wraps functions, and tells halfcheck what happens in them."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method. The wrapper is called as `wrapper(original, *args, **kwargs)`."""

    def saw(self, name: str, words: str, precision: str | None = None) -> None:
        """Record that the script uses a framework.

        `name` is the strategy's name, which known issues match. `words` describes it in the report. `precision` is
        "fp16" or "bf16" if the script has asked the framework for that.
        """

    def promising(self, promise: Promise) -> AbstractContextManager[None]:
        """Return a context in which the framework's backward passes are held to this promise.

        If such contexts are nested, the outermost promise holds, unless it has `any_caller` set.
        """

    def expecting_promise(self, by: str, optimizers: Callable[[], Iterable[Any]]) -> AbstractContextManager[None]:
        """Return a context, for the framework's whole training loop, in which a promise must be made.

        If one of `optimizers()` steps before any backward pass has run under a promise with this `by`, the run ends
        without a verdict. So a release that no longer calls a wrapped method cannot pass unchecked. `optimizers` is
        called at each step, and returns none if the script has taken over the part that makes the promise.
        """
        return nullcontext()

    def stepping(self, optimizer: Any, skipped: Callable[[], bool] | None = None) -> AbstractContextManager[None]:
        """Return a context for all of one optimizer step, with the framework's unscaling and clipping.

        `skipped` is called afterwards, and returns whether the framework reports the step as skipped.
        """

    def clipping(self, limit: float, clip: Callable[[], Any]) -> Any:
        """Call `clip`, which clips the gradients to the norm `limit` and returns their norm. Return that norm."""

    def rounded(self, name: str, buffer: torch.Tensor) -> None:
        """Record that the framework has rounded a buffer to half precision, although the script did not ask for it."""

    def mark_inconclusive(self, reason: str) -> None:
        """Record that something may legitimately alter gradients. A gradient that differs is then not judged."""
        self.doubt(reason)

    def doubt(self, reason: str) -> None:
        """Do the same as `mark_inconclusive`."""

    def cannot_follow(self, reason: str) -> NoReturn:
        """End the run without a verdict, and show this reason."""


class Framework:
    """Tells `halfcheck run` what it cannot see of a framework by watching torch. Every part is optional.

    Register a subclass in the entry-point group halfcheck.frameworks, under the name of the module that it wraps.
    halfcheck instantiates the subclass as soon as a script has imported that module.
    """

    packages: tuple[str, ...] = ()
    """The distributions whose versions the report lists."""
    plumbing: tuple[str, ...] = ()
    """The framework's own modules and packages.

    Their gradient hooks and autograd functions are taken to leave the gradient as it is, and their factors on a loss
    are held against the promise. Those of any other module are part of the script's objective.
    """

    def attach(self, watch: Watch, module: Any) -> None:
        """Wrap the framework's functions. `module` is the one that the entry point names."""

    def pieces(self, tensor: torch.Tensor) -> list[Shard] | None:
        """Return the shards that a flat, gathered or sharded tensor of this framework holds. None for any other."""
        return None

    def is_transient(self, weight: torch.Tensor) -> bool:
        """Tell whether the framework frees this frozen weight after its use, so that a tape needs a copy of it."""
        return False

    def rank_divisors(self) -> Mapping[torch.Tensor, float]:
        """Return what each weight's gradient is divided by after the sum over the ranks, where the script set it."""
        return {}

    def engine(self, optimizer: torch.optim.Optimizer) -> Engine | None:
        """Describe the wrapper around this optimizer, if this framework has put one around it."""
        return None

    def settings(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Optim | None:
        """Return a group's settings in torch's terms, if the optimizer is the framework's own SGD or Adam."""
        return None

    def state(self, optimizer: torch.optim.Optimizer, master: torch.Tensor) -> Mapping[str, Any] | None:
        """Return a tensor's optimizer state under torch's keys, if the framework's optimizer keeps it otherwise."""
        return None

    def gradient_factor(self, optimizer: torch.optim.Optimizer, kwargs: dict[str, Any]) -> float | None:
        """Return the factor by which the framework's optimizer multiplies the gradients in `step(**kwargs)`."""
        return None

    def orthogonalizes(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
        """Tell whether the framework promises Muon's update for this group."""
        return False
