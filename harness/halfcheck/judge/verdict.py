"""What the judge hands back."""

from dataclasses import dataclass, field

CHECKS = (
    "run",
    "precision",
    "cast",
    "gradient",
    "update",
    "scaler",
    "skip",
    "schedule",
    "ranks",
    "resume",
    "drift",
)


@dataclass(frozen=True)
class Finding:
    check: str
    signature: tuple[str, ...]
    """Names for what was measured, which known issues match. A wrong gradient can have several causes."""
    step: int | None
    message: str
    rank: int | None = None
    parameter: str | None = None
    ratio: float | None = None
    """Applied over true gradient."""

    def __str__(self) -> str:
        place = (("step ", self.step), ("rank ", self.rank), ("", self.parameter))
        where = ", ".join(f"{label}{value}" for label, value in place if value is not None)
        first, newline, rest = self.message.partition("\n")
        return f"{self.check}: {where and f'{where}: '}{first} [{' + '.join(self.signature)}]{newline}{rest}"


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
class Layer:
    """How one layer's gradients sit in fp16's range."""

    name: str
    weight_flushed: float
    output_flushed: float
    headroom_bits: float | None


@dataclass
class WorstTensor:
    """Of the tensors that were judged, the one on which a fault could hide best."""

    name: str
    sensitivity: float
    """The smallest wrong factor on its gradient alone, less 1, that a typical step would have shown."""


@dataclass
class Verdict:
    ran: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    sensitivity: float | None = None
    """The smallest wrong factor on the applied gradient, less 1, that a typical step would have shown."""
    worst_tensor: WorstTensor | None = None
    not_judged: list[str] = field(default_factory=list)
    """Tensors whose budget was as large as their gradient on every step."""
    notes: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
