"""What the judge hands back."""

from dataclasses import dataclass, field

from halfcheck.replay.interface import Layer

# The columns of the closing table. Each check belongs to one, and a finding bears its name.
CHECKS = ("run", "precision", "cast", "gradient", "update", "scaler", "skip", "schedule", "ranks", "resume", "drift")

# Mistakes whose result the judge can predict. A finding names one only if it is just what that mistake would give.
AS_IF = {
    "dummy_step": "the optimizer had taken one step on a zero gradient",
    "scale_held": "the scaler had not been told",
    "update_per_group": "the scaler were updated once for each parameter group",
    "new_scaler": "the scaler had started anew",
}


@dataclass(frozen=True)
class Finding:
    """One thing that was wrong."""

    check: str
    signature: tuple[str, ...]
    """Names for what was measured, which known issues match. A wrong gradient can have several causes."""
    step: int | None
    message: str
    rank: int | None = None
    parameter: str | None = None
    ratio: float | None = None
    """Applied over true gradient."""
    as_if: str | None = None
    """The key in `AS_IF` of the mistake that predicts this finding."""
    stray: float = 0.0
    """The largest relative error left after a common wrong factor is divided out. A large one means a second fault."""
    tags: tuple[str, ...] = ()
    """Words for the circumstances, which known issues can match."""

    def __str__(self) -> str:
        place = (("step ", self.step), ("rank ", self.rank), ("", self.parameter))
        where = ", ".join(f"{label}{value}" for label, value in place if value is not None)
        first, newline, rest = self.message.partition("\n")
        if self.as_if:
            first += f", as if {AS_IF[self.as_if]}"
        head = f"{self.check}: {where}" if where else self.check
        return f"{head}: {first} [{' + '.join(self.signature)}]{newline}{rest}"


@dataclass
class Point:
    """One step, for plots."""

    step: int
    loss: float | None
    fp32_loss: float | None = None
    scale: float | None = None
    skipped: bool = False
    budget_used: float | None = None
    """The worst gradient error over its budget."""


@dataclass
class WorstTensor:
    """Of the tensors that were judged, the one on which a fault could hide best."""

    name: str
    sensitivity: float
    """The smallest wrong factor on its gradient alone, less 1, that a typical step would have shown."""


@dataclass
class RoundingCost:
    """How far a script's rounding has put the gradient of one step from that of the same script wholly in fp32."""

    whole: float
    worst: float
    worst_tensor: str
    is_pinned: bool
    """The figures leave out the ReLUs and their like that fp32 would have met on their other side."""


@dataclass
class Verdict:
    """All that the judge has to say about one case or script."""

    ran: set[str] = field(default_factory=set)
    """The columns in which some check ran."""
    findings: list[Finding] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    sensitivity: float | None = None
    """The smallest wrong factor on the applied gradient, less 1, that a typical step would have shown."""
    worst_tensor: WorstTensor | None = None
    rounding: RoundingCost | None = None
    not_judged: list[str] = field(default_factory=list)
    """Tensors whose budget was as large as their gradient on every step."""
    not_tested: list[str] = field(default_factory=list)
    """What else this case leaves open, a phrase each."""
    cut_short: bool = False
    """A known issue kept some of the run from being judged."""
    blind: bool = False
    """Every expected update was below the tolerance, so a stack that never trains would pass."""
    swallowed: float | None = None
    """Without masters, the share of the update that rounding lost."""
    notes: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    def leave_behind_known_issue(self, what: str) -> None:
        """Note something that was not judged, since a known issue was in the way."""
        self.cut_short = True
        self.leave_open(what)

    def leave_open(self, what: str) -> None:
        if what not in self.not_tested:
            self.not_tested.append(what)
