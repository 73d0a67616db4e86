"""The checksums by which the ranks of a script compare their optimizers."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """One thing that an optimizer keeps."""

    label: str
    """Such as "state['exp_avg']" or "param_groups[0]['betas']"."""
    weight: str | None = None
    """None if it belongs to no single weight."""


@dataclass(kw_only=True)
class StateDigests:
    """A checksum of this rank's part of each entry, around one step."""

    before: dict[Entry, int] = field(default_factory=dict)
    after: dict[Entry, int] = field(default_factory=dict)
    gradients: dict[str, int] = field(default_factory=dict)
    """A checksum of the gradient that the update was given for each weight."""
    unreadable: set[str] = field(default_factory=set)
    """The labels of the entries that have no checksum."""
