"""What the recorder knows about a tape besides its operators: where values and factors came from."""

from dataclasses import dataclass, field

import torch

from halfcheck.record.kernels import CompiledGraph
from halfcheck.script.framework import Shard
from halfcheck.script.probe.contents import Contents
from halfcheck.script.probe.dataflow import Origin
from halfcheck.script.probe.shards import Weight, weights_of
from halfcheck.tape.tape import Operator, Value

SCALER = "<scaler>"  # stands for the module of a factor that is a loss scale


@dataclass(eq=False)
class Leaf:
    """A leaf of the autograd graph, usually a weight, as it was when an operator read it. A tape starts from leaves."""

    tensor: torch.Tensor
    contents: Contents
    """What the tensor held at that time."""
    shards: list[Shard]
    steps_before: int
    """The number of steps that all optimizers together had taken by that time."""

    @property
    def weights(self) -> set[Weight]:
        return weights_of(self.shards)


@dataclass(frozen=True)
class GraphBreak:
    """A value was rebuilt outside autograd, as by `torch.tensor(loss)` or from `loss.item()`."""

    leaves: list[Leaf]
    """The leaves that the original value depended on, and that get no gradient through the new one."""
    source_line: str


@dataclass(frozen=True)
class Summands:
    """The taped scalars that one addition read."""

    source_line: str
    numbers: dict[Value, torch.Tensor]


@dataclass
class Provenance:
    """Where the operators and values on the recorder's tape came from."""

    leaves: dict[Value, Leaf] = field(default_factory=dict)
    untaped: dict[Value, str] = field(default_factory=dict)
    """The values whose history autograd knows and the recorder missed, each with its last operator and line."""
    graph_breaks: dict[Value, GraphBreak] = field(default_factory=dict)
    factor_modules: dict[Operator, str] = field(default_factory=dict)
    """The module that called each multiplication and division, or `SCALER`."""
    detach_lines: dict[Operator, str] = field(default_factory=dict)
    """The line of the script that called each `detach`."""
    detached_numbers: dict[Operator, torch.Tensor] = field(default_factory=dict)
    """The value of each scalar that was detached."""
    origins: dict[Operator, dict[int, Origin]] = field(default_factory=dict)
    """What an operator's constants were computed from, by their position among its arguments, where that is known."""
    number_lines: dict[Operator, str] = field(default_factory=dict)
    """The line of each sum of a scalar and something that came from the weights and has no gradient."""
    summands: dict[Operator, Summands] = field(default_factory=dict)
    past_terms: set[Operator] = field(default_factory=set)
    """The operators that have been terms of a backward pass's loss."""
    spent: set[Operator] = field(default_factory=set)
    """The operators whose saved tensors a backward pass has freed."""
    gathering_lines: dict[Operator, str] = field(default_factory=dict)
    """For each operator that reads other ranks' results as constants, the line that gathered those."""
    cache_errors: dict[Operator, float] = field(default_factory=dict)
    """For each product with a cached gradient, how far the other factor is from the result that was cached."""
    compiled: dict[Operator, CompiledGraph] = field(default_factory=dict)
    """The compiled graph for which each operator of an eager twin stands."""

    def graphs_of(self, operators: list[Operator]) -> list[CompiledGraph]:
        return list(dict.fromkeys(filter(None, map(self.compiled.get, operators)))) if self.compiled else []

    def keep_only(self, values: set[Value], operators: set[Operator]) -> None:
        alive = values | operators
        self.past_terms &= operators
        self.spent &= operators
        for name, table in vars(self).items():
            if isinstance(table, dict):
                setattr(self, name, {key: entry for key, entry in table.items() if key in alive})
