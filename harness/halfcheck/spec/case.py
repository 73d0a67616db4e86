"""A case: one scenario on one strategy in one precision."""

from dataclasses import dataclass, replace

import torch

from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import DTYPES
from halfcheck.spec.scenario import Scenario


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    strategy: str
    precision: str
    policy: Policy
    ranks: int
    seed: int
    same_as: str | None = None

    @property
    def id(self) -> str:
        return f"{self.scenario.name}-{self.strategy}-{self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def resumed(self) -> "Case":
        """The case as the processes that load its checkpoint run it."""
        return replace(self, ranks=max(1, self.ranks // 2)) if self.scenario.load == "other_ranks" else self
