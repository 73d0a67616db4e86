"""What the recorder knows about a tape besides its operators: where values and factors came from."""

from dataclasses import dataclass, field

import torch

from halfcheck.script.framework import Shard
from halfcheck.script.probe.dataflow import Origin
from halfcheck.script.probe.shards import Weight, weights_of
from halfcheck.tape.tape import Operator, Value
from halfcheck.tensors.store import LazyTensor

SCALER = "<scaler>"  # stands for the module of a factor that is a loss scale


@dataclass(eq=False)
class Leaf:
    """A leaf of the autograd graph, usually a weight, as it was when an operator read it. A tape starts from leaves."""

    tensor: torch.Tensor
    contents: LazyTensor
    """A copy of what the tensor held at that time."""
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
    past_terms: set[Operator] = field(default_factory=set)
    """The operators that have been terms of a backward pass's loss."""

    def keep_only(self, values: set[Value], operators: set[Operator]) -> None:
        self.leaves = {value: leaf for value, leaf in self.leaves.items() if value in values}
        self.untaped = {value: words for value, words in self.untaped.items() if value in values}
        self.graph_breaks = {value: found for value, found in self.graph_breaks.items() if value in values}
        self.factor_modules = {call: module for call, module in self.factor_modules.items() if call in operators}
        self.detached_numbers = {call: x for call, x in self.detached_numbers.items() if call in operators}
        self.past_terms &= operators
        self.origins = {call: origins for call, origins in self.origins.items() if call in operators}
        self.number_lines = {call: line for call, line in self.number_lines.items() if call in operators}
        self.detach_lines = {call: line for call, line in self.detach_lines.items() if call in operators}
