"""What the recorder has to know about torch's operators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from halfcheck import torch_internals

# The schemas of these do not say that they update their running statistics.
UNMARKED_WRITES = ("running_mean", "running_var")
JUMPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside")
COMPARISONS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Schema:
    """The properties of one of torch's operators that decide how it is taped."""

    reads_values: bool
    """False for operators such as `zeros_like`, which take only a shape and a dtype from their input."""
    draws: bool
    """The result is random."""
    dropout_position: int | None
    """In a fused attention kernel, which returns no mask, the position of the dropout's probability."""
    rectifies: bool
    """The operator is a ReLU or a leaky ReLU."""
    jumps: bool
    """The result is a step function of the input, as in a quantiser."""
    compares: bool
    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that the operator writes to."""


@cache
def schema_of(operator: Any) -> Schema:
    name = operator.overloadpacket.__name__
    names = [argument.name for argument in torch_internals.operator_schema(operator).arguments]
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(torch_internals.operator_schema(operator).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in UNMARKED_WRITES
    )
    # Attention and recurrent kernels carry this tag for their dropout, which is no result of theirs.
    fused = any(word in name for word in ("attention", "rnn"))
    draws = torch.Tag.nondeterministic_seeded in operator.tags and not fused
    reads_values = not (name.endswith("_like") or name.startswith(("new_", "is_", "sym_")))
    base = name.removesuffix("_")
    return Schema(
        reads_values=reads_values,
        draws=draws,
        dropout_position=names.index("dropout_p") if fused and "dropout_p" in names else None,
        rectifies=base in ("relu", "leaky_relu"),
        jumps=base in JUMPS,
        compares=base in COMPARISONS,
        written=written,
    )


def name_of_operator(function: Any) -> str:
    """Return the name of one of torch's operators, the same for its in-place form. A custom function has none."""
    packet = getattr(function, "overloadpacket", None)
    return packet.__name__.removesuffix("_") if packet else ""
