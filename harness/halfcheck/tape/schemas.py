"""What the recorder has to know about torch's operators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

# The schemas of these do not say that they update their running statistics.
UNMARKED_WRITES = ("running_mean", "running_var")
JUMPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside")
COMPARISONS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Schema:
    reads_values: bool
    """This is false for operators such as `zeros_like`, which take only a shape and a dtype from their input."""
    draws: bool
    rectifies: bool
    jumps: bool
    """The result is a step function of the input, as in a quantiser."""
    compares: bool
    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that the operator writes to."""


@cache
def schema_of(operator: Any) -> Schema:
    name = operator.overloadpacket.__name__
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in UNMARKED_WRITES
    )
    # Attention and recurrent kernels carry this tag for their dropout, which is no result of theirs.
    fused = any(word in name for word in ("attention", "rnn"))
    draws = torch.Tag.nondeterministic_seeded in operator.tags and not fused
    reads_values = not (name.endswith("_like") or name.startswith(("new_", "is_", "sym_")))
    base = name.removesuffix("_")
    return Schema(reads_values, draws, base in ("relu", "leaky_relu"), base in JUMPS, base in COMPARISONS, written)
