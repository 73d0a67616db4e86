"""Where in the source an operator was called."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn


class Place(NamedTuple):
    """A line outside torch. All layers that run it share one place."""

    file: str
    line: int
    part: str = ""
    """Where the line runs a container of torch's, such as a `Sequential`, the class of the layer inside that."""


@dataclass(frozen=True, slots=True)
class Site:
    """The place of one call, and the innermost module that was running."""

    place: Place
    module: nn.Module | None
