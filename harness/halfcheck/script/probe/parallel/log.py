"""Keeps all that a rank has taped since the last step and that another rank's loss may depend on."""

from dataclasses import dataclass, field
from typing import Any

from halfcheck.record.parallel import Group
from halfcheck.script.probe.provenance import Leaf, Provenance
from halfcheck.tape.tape import Operator, Value, flat, needed


@dataclass(eq=False)
class ExchangeLog:
    """A pass's own tape has only what lies behind its loss. A tensor that is sent away need not lie there."""

    backward_exchanges: dict[Any, dict[tuple[str, Group], None]]
    """For each class of custom function, the kinds and groups of the exchanges in its backward pass."""
    groups: set[Group]
    passes: list[Any] = field(default_factory=list)
    """Each `TapedPass` since the last step."""
    operators: dict[Operator, None] = field(default_factory=dict)
    leaves: dict[Value, Leaf] = field(default_factory=dict)
    sources: dict[Value, Value] = field(default_factory=dict)
    """For each leaf that was made after something had been received, the value that its tensor had before."""
    has_sent: bool = False
    has_received: bool = False
    _fresh: list[Value] = field(default_factory=list)

    def keep(self, values: list[Value]) -> None:
        self._fresh += values

    def collect(self, operators: list[Operator], provenance: Provenance) -> None:
        """Take what lies behind the kept values from the recorder, before it drops that."""
        if not self._fresh:
            return
        behind = needed(operators, self._fresh)
        self.operators.update(dict.fromkeys(behind))
        for value in flat(operator.inputs for operator in behind):
            if value in provenance.leaves:
                self.leaves[value] = provenance.leaves[value]
        self._fresh = []

    def next(self) -> "ExchangeLog":
        return ExchangeLog(self.backward_exchanges, self.groups)
