"""Fits a short set of scenarios to a user's workload."""

import math
from dataclasses import dataclass, replace

from halfcheck import loading
from halfcheck.spec.scenario import Event, Optim, Scaling, Scenario
from halfcheck.suite.catalog.workloads import hf

DEFAULT_OPTIMIZER = Optim(kind="adamw", lr=1e-5, weight_decay=0.01)
DEFAULT_STEPS = 5
USUAL_SCALE = 2.0**16
ROOM = 8  # between the first step's peak and overflow: for one growth, and for later batches to differ


@dataclass(frozen=True)
class Scales:
    """The loss scales that suit a model in fp16."""

    edge: float
    """Up to this scale nothing overflows in any framework, so it is cautious."""
    too_high: float
    """At this scale some layer's gradient is sure to overflow."""

    @classmethod
    def of(cls, safe_scale: float, headroom_bits: float) -> "Scales":
        edge = 2.0 ** math.floor(math.log2(min(max(safe_scale, 1), 2.0**30)))
        return cls(edge, max(2.0 ** math.ceil(headroom_bits + 0.5), 2 * edge))


def absolute(reference: str, shrunk: bool = False) -> str:
    return hf.absolute(reference, shrunk) if reference.startswith(hf.PREFIX) else loading.absolute(reference)


def plain(reference: str, optimizer: Optim, steps: int | None) -> Scenario:
    return Scenario("model_plain", "your model, trained plainly", optimizer, reference, steps or DEFAULT_STEPS)


def around(base: Scenario, scales: Scales, norm: float) -> tuple[Scenario, ...]:
    """Return the plain scenario and its variants, for a model whose first gradient has this norm."""
    scaling = Scaling(initial=max(1.0, min(USUAL_SCALE, scales.edge / ROOM)))
    base = replace(base, scaling=scaling)
    # A fused kernel skips by itself, and may leave the state that was allocated for it as it found it.
    fused = base.optimizer.kernel == "fused"
    # The built-in scenarios already resume the optimizers that have a rule.
    resume = replace(
        base, name="model_resume", about="your optimizer's state, across a checkpoint", steps=3, save_after=2
    )
    resumes = (resume,) if base.optimizer.kind == "other" else ()
    return (
        replace(base, subject="plain"),
        replace(base, name="model_accumulate", about="your model, over two micro-batches", steps=2, accumulation=2,
                subject="accumulation"),
        replace(base, name="model_clip", about="your model, clipped by norm", steps=2, clip_norm=norm / 4),
        replace(base, name="model_growth", about="your model while the scale grows", steps=2,
                scaling=replace(scaling, interval=1), requires=("scaler",)),
        replace(base, name="model_inf", about="your model with an infinite loss", steps=3, events=(Event(2, "inf"),)),
        replace(base, name="model_overflow", about="your model from a scale that is too high", subject="backoff",
                steps=round(math.log2(scales.too_high / scales.edge)) + 1, scaling=Scaling(initial=scales.too_high),
                requires=("scaler",), poison_memory=fused and base.optimizer.kind == "sgd"),
        *resumes,
    )  # fmt: skip
