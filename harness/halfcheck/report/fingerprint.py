"""The fingerprint in a script's report: a few numbers for each weight and step, by which two runs are compared.

docs/diff.md describes the format. Within one format number, a field may be added if it has a default.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from halfcheck.errors import BadInput
from halfcheck.record.summaries import PROJECTIONS, Draw, RowKind
from halfcheck.replay.short_sketch import buckets_for
from halfcheck.report.document import Report

KEY, VERSION = "fingerprint", 1
BY_HAND = "an update by hand"  # stands for the optimizer of a script that has none
AGAIN = "make it again with `halfcheck run --report DIR SCRIPT`"

Dtype = Annotated[str, msgspec.Meta(pattern=r"\A(fp32|fp16|bf16)\Z")]
Magnitude = Annotated[float, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


@dataclass(frozen=True)
class TensorMark:
    """What stands for one tensor."""

    numbers: bytes
    """The norm, and then the short sketch, as little-endian fp32."""
    checksum: int = 0
    """Tensors with the same bits have the same one. A gradient from before the clipping has none."""

    @classmethod
    def of(cls, norm: float, sketch: np.ndarray, checksum: int = 0) -> "TensorMark":
        return cls(np.append(norm, sketch).astype("<f4").tobytes(), checksum % 2**32)

    @property
    def norm(self) -> float:
        return float(np.frombuffer(self.numbers, "<f4")[0])

    @property
    def sketch(self) -> np.ndarray:
        return np.frombuffer(self.numbers, "<f4")[1:].astype(np.float64)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(np.frombuffer(self.numbers, "<f4")).all())


@dataclass(kw_only=True)
class WeightStep:
    """One weight in one step. A tensor that is None is all zeros."""

    group: Count
    before: TensorMark
    update: TensorMark
    """Its checksum is that of the weight after the step."""
    gradient: TensorMark | None = None
    """The sum of the backward passes, unscaled, before any clipping or edit."""
    received: TensorMark | None = None
    """The gradient that the optimizer was given."""
    descent: float = 0.0
    """The inner product of that with the update."""
    state: dict[str, TensorMark] = field(default_factory=dict)
    count: int | None = None
    had_state: bool = False
    noise: Magnitude = 0.0
    """How far rounding may have moved the gradient."""
    drift: Magnitude = 0.0
    """How far the gradient moved when every weight was shaken by the `shake` of its last step."""
    shake: Magnitude = 0.0


@dataclass(kw_only=True)
class StoredGroup:
    """One parameter group of an optimizer."""

    optimizer: str
    has_rule: bool
    """The optimizer is an SGD or an Adam, and its settings have the meanings that they have in torch."""
    rate: float | None
    weight_decay: Magnitude
    is_decoupled: bool
    """The decay is not added to the gradient."""
    settings: dict[str, str]


@dataclass(kw_only=True)
class StoredRows:
    """The rows of data of one step, from all ranks and micro-batches."""

    kind: RowKind
    count: Count
    totals: list[float]
    """The sum of each column of the rows' marks."""
    marks: list[list[float]]
    """Each row's own, unless the rows are many, or so short that their marks would give them away."""
    vocabulary: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0


@dataclass(kw_only=True)
class StoredPass:
    """One backward pass on one rank."""

    targets: Count
    """The targets of its cross-entropies or, without any, its rows."""
    weight: float | None
    """What the weights of its targets add up to in the step's loss, where that shows."""


@dataclass(kw_only=True)
class StoredClip:
    """The clipping of a step."""

    limit: float
    by_value: bool


@dataclass(kw_only=True)
class StoredStep:
    """One optimizer step on all ranks. Optimizers that step on the same backward passes share one."""

    number: int
    """It counts the steps of `--skip` too."""
    place: str
    outcome: Literal["taken", "skipped", "not finite"]
    ranks: Positive
    computed_in: Dtype
    weights_in: Dtype
    """The coarsest dtype in which any copy of a weight is kept."""
    masters_in: Dtype
    state_in: Dtype
    passes: list[StoredPass]
    rows: StoredRows | None
    targets: tuple[Count, int]
    """The number of all targets, and their hash."""
    draws: list[Draw]
    choices: int | None
    has_batch_norm: bool
    is_kinked: bool
    loss: float | None
    """In fp32, over all ranks and micro-batches."""
    loss_scale: float | None
    clip: StoredClip | None
    edited_at: str | None
    """Where the script changed the gradients by hand, and `hand_factor` the factor by which that changed their norm."""
    hand_factor: float = 1.0
    scheduler_position: int | None
    groups: list[StoredGroup]
    weights: dict[str, WeightStep]
    loss_noise: Magnitude = 0.0
    noise_samples: Positive = 1
    drift_samples: Positive = 1


@dataclass(kw_only=True)
class Fingerprint:
    """The steps of a run up to the first provoked one."""

    version: int = VERSION
    seed: int | None
    unwatched: Count
    """The number of steps that `--skip` let go by."""
    has_dropout: bool
    """False under `--no-dropout`."""
    shapes: dict[str, list[Count]]
    frozen: dict[str, TensorMark]
    frozen_in: Dtype
    steps: list[StoredStep]

    def size_of(self, name: str) -> int:
        return int(np.prod(self.shapes[name], dtype=np.float64))

    def stored(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


def read(report: Report, path: str) -> Fingerprint:
    """Return the fingerprint of the report that was read from this path."""
    if [case["scenario"] for case in report["cases"]] != ["script"]:
        raise BadInput(f"{path} is a report of the suite; `halfcheck compare` compares those")
    if KEY not in report:
        raise BadInput(f"{path} has no fingerprint, since an earlier halfcheck wrote it; {AGAIN}")
    version = report[KEY].get("version") if isinstance(report[KEY], dict) else None
    if type(version) is int and version > VERSION:
        raise BadInput(
            f"{path} has fingerprint format {version}, and this halfcheck reads up to {VERSION}; upgrade halfcheck"
        )
    try:
        fingerprint = msgspec.convert(report[KEY], Fingerprint)
    except msgspec.ValidationError as error:
        raise BadInput(f"the fingerprint in {path} is damaged: {error}; {AGAIN}") from None
    if version != VERSION or not _is_consistent(fingerprint):
        raise BadInput(f"the fingerprint in {path} is damaged: its parts do not fit together; {AGAIN}")
    return fingerprint


def _is_consistent(fingerprint: Fingerprint) -> bool:
    marks = list(fingerprint.frozen.items())
    numbers: dict[frozenset[str], int] = {}
    for step in fingerprint.steps:
        follows_on = numbers.get(frozenset(step.weights), step.number - 1) == step.number - 1
        numbers = {names: number for names, number in numbers.items() if names.isdisjoint(step.weights)}
        numbers[frozenset(step.weights)] = step.number
        if not (step.weights and follows_on and _rows_are_consistent(step.rows)):
            return False
        for name, weight in step.weights.items():
            if weight.group >= len(step.groups):
                return False
            tensors = (weight.before, weight.update, weight.gradient, weight.received, *weight.state.values())
            marks += [(name, mark) for mark in tensors if mark]
    return all(
        name in fingerprint.shapes
        and len(mark.numbers) == 4 * (1 + buckets_for(fingerprint.size_of(name)))
        and mark.is_finite
        for name, mark in marks
    )


def _rows_are_consistent(rows: StoredRows | None) -> bool:
    if rows is None:
        return True
    columns = 2 if rows.kind == "tokens" else PROJECTIONS + 1
    widths = {len(row) for row in rows.marks}
    return len(rows.totals) == columns and len(widths) <= 1 and all(2 <= width <= columns for width in widths)
