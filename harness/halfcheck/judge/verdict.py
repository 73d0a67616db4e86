"""What the judge hands back."""

from dataclasses import dataclass, field

DIFFERENCES = ("skipped_differs", "scale_differs", "lrs_differs", "masters_differ", "moments_differ", "counts_differ")
# What each check can find. The tests hold a broken strategy against every one of these.
SIGNATURES = {
    "run": (
        *("raised", "died", "hung", "mismatch", "miscounted", "incomplete_record"),
        *("diverged", "nothing_judged", "no_reference"),
    ),
    "precision": ("master_dtype", "created_dtype", "weight_dtype", "compute_dtype", "buffer_rounded"),
    "cast": ("stale_at_start", "stale_weights"),
    "gradient": (
        *("growth", "growth_in_part", "unscaled_loss", "not_unscaled", "clipped_while_scaled", "not_clipped"),
        *("accumulation_twice", "accumulation_summed", "accumulation_lost", "ranks_twice", "ranks_summed"),
        *("sign", "zero", "wrong_norm", "unexplained"),
    ),
    "update": (
        *("moved_at_start", "counted_at_start", "wrong_master", "wrong_moment", "step_count"),
        *("not_finite", "frozen_moved", "buffer"),
    ),
    "scaler": (
        "wrong_start",
        "grew_early",
        "not_grown",
        "wrong_growth",
        "not_lowered",
        "wrong_backoff",
        "floor_passed",
    ),
    "skip": ("not_skipped", "state_moved", "state_created", "unreported", "healthy_skipped", "not_taken"),
    "schedule": ("wrong_lr", "advanced_on_skip", "not_advanced"),
    "ranks": DIFFERENCES,
    "resume": DIFFERENCES,
    "drift": ("drifted",),
}
CHECKS = tuple(SIGNATURES)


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
