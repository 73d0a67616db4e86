"""Measures a gradient against that of fp32, tensor by tensor."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from halfcheck.tensors.values import norm

Sketches = Mapping[str, torch.Tensor]

# A gradient that should be zero, as that of a bias before a norm, is all rounding in fp32 too, and thousands of times
# smaller there. No error of a real gradient is that large.
NO_GRADIENT = 100
# A gradient of a few elements can be near zero by chance, and so counts for less.
FULL_SIZE = 32


@dataclass(frozen=True)
class Distance:
    """How far a gradient is from that of fp32, as shares of the latter."""

    errors: dict[str, float]
    whole: float
    """Of all tensors as one vector, in which the large ones dominate."""
    typical: float
    """The root mean square of the tensors' own errors. Its squares add up over the places."""
    worst_tensor: str

    @property
    def worst(self) -> float:
        return self.errors.get(self.worst_tensor, 0.0)


@dataclass(frozen=True)
class Yardstick:
    """The fp32 gradient of the tensors that count."""

    exact: Sketches
    sizes: Mapping[str, int]

    @classmethod
    def of(cls, exact: Sketches, actual: Sketches, shapes: Mapping[str, torch.Size]) -> "Yardstick":
        names = (name for name in exact if name in actual and name in shapes)
        real = [name for name in names if norm(actual[name] - exact[name]) < NO_GRADIENT * norm(exact[name])]
        return cls({name: exact[name] for name in real}, {name: shapes[name].numel() for name in real})

    def only(self, names: Collection[str]) -> "Yardstick":
        return Yardstick({name: self.exact[name] for name in names}, self.sizes)

    def measure(self, gradients: Sketches) -> Distance:
        return self.of_errors({name: norm(gradients.get(name, 0) - x) / norm(x) for name, x in self.exact.items()})

    def of_errors(self, errors: Mapping[str, float]) -> Distance:
        """A tensor that is not listed has no error, and one that is not finite is wholly wrong."""
        found = {name: errors.get(name, 0.0) for name in self.exact}
        found = {name: error if math.isfinite(error) else 1.0 for name, error in found.items()}
        counts = {name: min(self.sizes[name] / FULL_SIZE, 1.0) for name in found}
        norms = {name: norm(gradient) for name, gradient in self.exact.items()}
        whole = math.hypot(*(error * norms[name] for name, error in found.items()))
        squares = sum(counts[name] * error**2 for name, error in found.items())
        return Distance(
            errors=found,
            whole=whole / (math.hypot(*norms.values()) or 1.0),
            typical=math.sqrt(squares / (sum(counts.values()) or 1.0)),
            worst_tensor=max(found, key=lambda name: counts[name] * found[name], default=""),
        )

    def together(self, one: Distance, other: Distance) -> Distance:
        """Return the distance that two independent errors give."""
        return self.of_errors({name: math.hypot(one.errors[name], other.errors[name]) for name in self.exact})
