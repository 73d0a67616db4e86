"""What ranks tell of a script's rounding: its places, the ranges of its layers, and its state in half precision."""

from dataclasses import dataclass, field

import torch

from halfcheck.replay.magnitudes import Magnitudes
from halfcheck.tape.sites import Place
from halfcheck.words import place

# These round outside any one line of the forward pass.
TF32 = Place("", 0, "products in TF32")
FP8 = Place("", 0, "casts to fp8")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a replay is to round. With no places, `alone` gives the script wholly in fp32, and its opposite as it is."""

    places: frozenset[Place] = frozenset()
    alone: bool = True
    """Only these places round. Otherwise they are moved to fp32, and all others round."""
    is_pinned: bool = False
    """Each ReLU and its like stays on the side where the script met it."""
    half: torch.dtype | None = None
    """The format in which to round, if it is not the script's own."""
    scale: float = 1.0
    shake: float = 0.0
    """Each element of the weights is moved at random, by about this share of itself."""
    seed: int = 0
    """It decides how `shake` moves them."""
    limit: float | None = None
    """With a limit, no operator rounds, but a half value beyond it becomes infinite."""


@dataclass(kw_only=True)
class PlaceDetails:
    """What is known of a place that rounds."""

    source: str = ""
    context: dict[int, str] = field(default_factory=dict)
    """The lines around it, by their numbers."""
    dtypes: set[str] = field(default_factory=set)
    is_weightless: bool = False
    """Nothing that it rounds depends on a weight that trains."""
    modules: dict[str, None] = field(default_factory=dict)
    """The names of the modules that ran it, in order."""


@dataclass(kw_only=True)
class Survey:
    """The places of one step that round, in the order in which they first ran."""

    places: dict[Place, PlaceDetails]
    has_pins: bool
    """Some operators, such as ReLU, can be kept on the side of their kink where the script met them."""
    has_free_kinks: bool
    """Others cannot."""
    has_choices: bool
    """Some operators, such as `max` and `topk`, always choose as they did in the script."""
    accumulates_in: torch.dtype | None
    """The half dtype in which gradients were added over the passes, if they were."""


@dataclass
class LayerMagnitudes:
    """The values that one layer has in half precision, and their gradients without any loss scale."""

    activations: Magnitudes = field(default_factory=Magnitudes)
    gradients: Magnitudes = field(default_factory=Magnitudes)


@dataclass(frozen=True, kw_only=True)
class HalfAverage:
    """One update of a tensor in half precision that follows a weight, as a moving average does."""

    name: str
    place: str
    dtype: str
    due: float
    """The summed size of the update in fp32, on a sample of the elements."""
    lost: float
    """The part of that which fell on elements that did not change."""
    rate: float
    """The share of its distance from the weight by which the update was to move it."""


def name_of_place(where: Place) -> str:
    """Name a line by its path from the working folder or, in an installed library, from that library's own."""
    if not where.file:
        return where.part or "an unknown line"
    line = place(where.file, where.line).rpartition("-packages/")[2]
    return f"{line} ({where.part})" if where.part else line
