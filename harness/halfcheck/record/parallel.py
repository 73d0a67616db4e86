"""How a rank's forward passes depend on other ranks, and how the ranks share a model."""

from dataclasses import dataclass, field
from typing import Literal

from halfcheck.record.passes import BackwardPass

Group = tuple[int, ...]  # the ranks of a process group
Role = Literal["tensor", "pipeline", "context", "expert", "data"]

SEND = "send"  # the kind of exchange that has one sender and one receiver
BY_RANK = " on rank"  # in the name of a weight, it comes before the ranks that hold it
SUMMING = ("all-reduce", "reduce-scatter", "reduce")


@dataclass(frozen=True)
class Exchange:
    """One collective of a forward pass, or one send with its receive."""

    kind: str
    ranks: Group
    place: str
    number: int = 0
    """Counts the collectives of these ranks, or this rank's sends. It is 0 if only a backward pass makes it."""
    checksum: int | None = None
    """The checksum of this rank's tensor, for a send and an all-gather."""
    function: str | None = None
    """The script's custom function that made the exchange, and so answers for its backward pass."""
    backward: tuple[str, ...] = ()
    """The kinds of exchange that the backward pass of that function was seen to make."""


@dataclass(kw_only=True)
class Node:
    """One event in a rank's forward passes."""

    after: list[int]
    """The earlier nodes of the same rank that it directly depends on."""


@dataclass(kw_only=True)
class LayerNode(Node):
    """Weights meet data, or one another."""

    weights: list[str]


@dataclass(kw_only=True)
class Message(Node):
    """One end of a tensor's way from one rank to another. A collective has a message for each pair of ranks."""

    exchange: Exchange
    peer: int | None
    """It is None for a receive from any rank."""
    size: int
    lane: int = 0
    """Tells the tensors of one coalesced collective apart."""


@dataclass(kw_only=True)
class SentMessage(Message):
    is_continued: bool = False
    """The rank later starts a backward pass from this tensor, as a pipeline's stage does."""


@dataclass(kw_only=True)
class ReceivedMessage(Message):
    needs_gradient: bool = True


@dataclass(kw_only=True)
class BackwardExchange(Node):
    """A custom function that talks to other ranks only in its backward pass."""

    exchange: Exchange


@dataclass(kw_only=True)
class LossNode(Node):
    backward: BackwardPass


@dataclass(frozen=True, kw_only=True)
class Holding:
    """One weight, as a rank's forward passes have read it."""

    checksum: int
    shape: tuple[int, ...]
    is_uniform: bool
    """All elements are equal, so equal values on another rank prove nothing."""
    is_shared_by_heads: bool
    """It is the gain or the bias of a norm that runs over each attention head alike."""
    is_looked_up: bool
    """The weight is the table of an embedding."""


@dataclass(kw_only=True)
class RankGraph:
    """All forward passes of a step on one rank, cut down to weights, exchanges and losses."""

    nodes: list[Node] = field(default_factory=list)
    holdings: dict[str, Holding] = field(default_factory=dict)
    declared: dict[str, Group] = field(default_factory=dict)
    """For each weight that is a DTensor, the ranks of its mesh."""
    axes: dict[Group, str] = field(default_factory=dict)
    """The axes of the DTensors that the forward passes read, with their names if they have any."""
    groups: set[Group] = field(default_factory=set)
    """All groups in which the rank has made a collective."""
    opaque: list[str] = field(default_factory=list)
    """The custom functions that talk to other ranks, and whose forward pass cannot be differentiated."""
    has_shaping: bool = False
    """A hook or a function changes a gradient, and neither computes anything nor talks to other ranks."""


@dataclass(frozen=True)
class Axis:
    """One way in which the work is split. Each rank is in at most one of its groups."""

    role: Role
    groups: tuple[Group, ...]
    name: str = ""
    """What the script calls it."""

    def __str__(self) -> str:
        return f"the {self.role} axis" + (f' "{self.name}"' if self.name else "")

    @property
    def size(self) -> int:
        return max(map(len, self.groups))

    def joins(self, rank: int, other: int) -> bool:
        return any(rank in group and other in group for group in self.groups)


@dataclass(frozen=True)
class Miscount:
    """A wrong way to take the norm of the whole gradient, and the norm that it gives."""

    words: str
    norm: float


@dataclass(kw_only=True)
class Mesh:
    """How the ranks have shared the model in one step. Weights have names that hold across the ranks."""

    axes: list[Axis]
    replicas: list[Group]
    """Each group of ranks that computes its losses without the others."""
    first_losses: list[int]
    """One rank for each distinct loss."""
    rounding: float = 0.0
    """The share by which two gradients that should be equal may differ."""
    holders: dict[str, Group] = field(default_factory=dict)
    """The ranks that hold each weight, or a part of it."""
    copied: set[str] = field(default_factory=set)
    """The weights of which two ranks of one replica hold the same part."""
    undecided: set[str] = field(default_factory=set)
    """The weights that were equal on several ranks and are treated as shards, although they may be meant as copies."""
    has_free_factor: bool = False
    """The gradient reaches `.grad` only after the backward passes, so a factor on all of it may be meant."""
    overflow_target: str | None = None
    """The last rank's own name for a weight that is no copy. An overflow in that one has to be told to the others."""
    course: list[str | Exchange] = field(default_factory=list)
    """The weights and the exchanges of one micro-batch, in the order of its forward pass."""
    norm: float = 0.0
    """The norm of the whole gradient, after the script's own edits and before torch's clipping."""
    miscounts: list[Miscount] = field(default_factory=list)

    def axis_of(self, rank: int, other: int) -> Axis | None:
        return next((axis for axis in self.axes if axis.joins(rank, other)), None)

    def has(self, role: Role) -> bool:
        return any(axis.role == role for axis in self.axes)

    @property
    def counts(self) -> list[int]:
        """The numbers of ranks that a script could divide or multiply by, without 1."""
        ranks = sum(map(len, self.replicas))
        return [count for count in range(2, ranks + 1) if not ranks % count]
