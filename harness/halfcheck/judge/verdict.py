"""What the judge hands back."""

from dataclasses import dataclass, field

DIFFERENCES = ("skipped_differs", "scale_differs", "lrs_differs", "masters_differ", "moments_differ", "counts_differ")
# What each check can find. The tests hold a broken strategy against every one of these.
SIGNATURES: dict[str, tuple[str, ...]] = {
    "run": (
        *("raised", "died", "hung", "mismatch", "miscounted", "incomplete_record"),
        *("diverged", "nothing_judged", "no_reference"),
    ),
    "precision": ("master_dtype", "created_dtype", "weight_dtype", "compute_dtype", "buffer_rounded"),
    "cast": ("stale_at_start", "stale_weights"),
    "gradient": (
        *("growth", "growth_in_part", "unscaled_loss", "not_unscaled", "clipped_while_scaled", "not_clipped"),
        *("accumulation_twice", "accumulation_summed", "accumulation_lost", "ranks_twice", "ranks_summed"),
        *("sign", "zero", "wrong_norm", "unexplained", "left_over", "no_gradient", "wrong_mean", "added_term_summed"),
    ),
    "update": (
        *("moved_at_start", "counted_at_start", "wrong_master", "wrong_moment", "step_count"),
        *("biased_rounding", "not_finite", "frozen_moved", "buffer", "not_orthogonal", "untied"),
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
    "resume": (*DIFFERENCES, "not_loaded", "wrong_export"),
    "drift": ("drifted",),
}
# Those that only `halfcheck run` finds. The tests hold a wrong script against each.
IN_SCRIPTS = {
    "gradient": ("backoff", "cleared"),
    "update": ("replaced_weights", "swallowed"),
    "skip": ("always_skipped",),
}
SIGNATURES |= {check: SIGNATURES[check] + names for check, names in IN_SCRIPTS.items()}
CHECKS = tuple(SIGNATURES)
# Mistakes whose result the judge can predict. A finding names one only if it is just what that mistake would give.
AS_IF = {
    "dummy_step": "the optimizer had taken one step on a zero gradient",
    "scale_held": "the scaler had not been told",
    "update_per_group": "the scaler were updated once for each parameter group",
    "new_scaler": "the scaler had started anew",
}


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
    as_if: str | None = None
    """The key in `AS_IF` of the mistake that predicts this finding."""
    stray: float = 0.0
    """If most tensors share a wrong factor, how far a wrong one is from that: beyond its budget, over its norm."""

    def __str__(self) -> str:
        place = (("step ", self.step), ("rank ", self.rank), ("", self.parameter))
        where = ", ".join(f"{label}{value}" for label, value in place if value is not None)
        first, newline, rest = self.message.partition("\n")
        first += f", as if {AS_IF[self.as_if]}" if self.as_if else ""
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
    not_tested: list[str] = field(default_factory=list)
    """What else this case leaves open, a phrase each."""
    blind: bool = False
    """No step was to move any weight so far that one which had stayed would have been noticed."""
    swallowed: float | None = None
    """Without masters, the share of the elements with a gradient whose update left them as they were."""
    notes: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    def leave_open(self, what: str) -> None:
        if what not in self.not_tested:
            self.not_tested.append(what)
