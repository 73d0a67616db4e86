"""What the judge is given for one step."""

from dataclasses import dataclass
from functools import cached_property

import torch

from halfcheck.judge.cost.places import PlaceCosts
from halfcheck.record.step import StepRecord
from halfcheck.replay.interface import Reference, Result
from halfcheck.spec.expectations import Expectations


@dataclass
class Fp32Step:
    """One step as fp32 computes it. The replay runs once, when its result is first needed."""

    reference: Reference
    scale: float
    """The loss scale that the stack ran this step under."""
    narrowest: torch.dtype
    """The dtype of the step that overflows first."""
    takes_norm: bool = False
    """The stack computes the gradient's norm, as it must for clipping."""
    replayed: Result | None = None

    @property
    def result(self) -> Result:
        if self.replayed is None:
            self.replayed = self.reference.run()
        return self.replayed

    @property
    def must_skip(self) -> bool:
        """The fp32 gradient itself is not finite."""
        return not self.result.finite

    @property
    def norm_overflows(self) -> bool:
        """The norm sums squares that fp32 cannot hold. Clipping may then drop the gradient, as torch's own does."""
        # The last doubling is left open for rounding.
        return self.takes_norm and self.result.norm**2 > torch.finfo(torch.float32).max / 2

    @cached_property
    def may_skip(self) -> bool:
        """Some value could have overflowed in half precision."""
        return self.must_skip or self.norm_overflows or self.scale > self.reference.peaks().safe_scale(self.narrowest)


@dataclass(frozen=True)
class Evidence:
    """The records of one step on all ranks, what was promised for it, and what fp32 makes of it."""

    records: list[StepRecord]
    expected: Expectations
    fp32: Fp32Step | None = None
    """None where no gradient is to be judged: at the start, after loading a checkpoint, and in a free run."""
    costs: PlaceCosts | None = None
    """One step of each of a script's optimizers has these, to tell what its rounding costs."""
