"""What a rank measures for the fingerprint of a script's step. It is all small, and holds no data and no weights."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

TOKEN_MODULUS = 2**31 - 1  # a prime
PROJECTIONS = 4  # of a row of numbers
RowKind = Literal["tokens", "numbers"]


class ShardSummary(NamedTuple):
    """One shard of a tensor. Each part adds up over the shards to that of the whole, the norm in squares."""

    values: torch.Tensor
    """The short sketch."""
    norm: float
    checksum: int


@dataclass(kw_only=True)
class ShardCourse:
    """What one step did to one shard of a weight."""

    before: ShardSummary
    update: ShardSummary
    """Its checksum is that of the weight after the step."""
    received: ShardSummary | None
    """The gradient that the optimizer was given, unscaled."""
    descent: float | None
    """The inner product of that gradient with the update."""
    state: dict[str, ShardSummary]
    """Each entry of the optimizer's state that has a value for every element, after the step."""
    count: int | None
    had_state: bool


@dataclass(frozen=True)
class Draw:
    """One call that drew random numbers, other than whole numbers and permutations."""

    place: str
    checksum: int
    use: Literal["dropout", "noise", "data"]
    """"data" is a new tensor from before the first layer, which may be a made-up batch."""
    before_rows: bool
    """The call came before the first layer, and so may have changed the rows."""
    keep: float | None = None
    """The share of its elements that a dropout keeps."""


@dataclass
class InputRows:
    """The rows that went into a model's first layer."""

    kind: RowKind
    marks: torch.Tensor
    """For each row of tokens, its hash and its length. For one of numbers, its projections and its squared norm."""
    size: int
    """The number of elements in the shortest row."""
    vocabulary: int = 0


@dataclass(kw_only=True)
class PassInputs:
    """What one forward pass read, and what kinds of operator it ran."""

    rows: list[InputRows] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    targets: int = 0
    """The number of targets that count in its cross-entropies."""
    targets_hash: int = 0
    choices_hash: int | None = None
    """The hash of the indices that top-k and its like chose, if the pass has any."""
    has_batch_norm: bool = False
    is_kinked: bool = False
    """It has an operator whose derivative jumps, and which another run may meet on its other side."""
    weights: int = 0
    """The number of elements in all the weights that its tape reads, frozen ones too."""


@dataclass(kw_only=True)
class StepSummaries:
    """One step on one rank. Shards have the keys that they have in the rest of the record."""

    shards: dict[tuple[str, int, int], ShardCourse]
    frozen: dict[tuple[str, int, int], ShardSummary]
    """Only an optimizer's first step has the weights that no optimizer trains."""
    frozen_shapes: dict[str, torch.Size]
    frozen_dtypes: set[str]
    state_dtypes: set[str]
    hyperparameters: list[dict[str, object]]
    """The plain entries of each parameter group."""
    passes: list[PassInputs]
    seed: int | None
    """torch's seed, unless the process still has the random one that it started with."""


def token_hashes(tokens: torch.Tensor) -> torch.Tensor:
    """Return a hash of each whole number. The sum of the hashes stands for the numbers in whatever order."""
    hashes = tokens.long() % TOKEN_MODULUS
    for constant in (1_013_904_223, 1_664_525, 69_069):
        hashes = (hashes * hashes + 48_271 * hashes + constant) % TOKEN_MODULUS
    return hashes
