"""Holds a step's applied gradient against the promised objective and, if it is wrong, against other objectives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from halfcheck.judge.evidence import Fp32Step
from halfcheck.judge.gradient import shards, sketches, weightings
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED, AppliedGradient, Diagnosis
from halfcheck.judge.gradient.products import StepNoise
from halfcheck.judge.gradient.weightings import Weighting
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers.rule import Recovered
from halfcheck.record.step import Gradients, StepRecord
from halfcheck.replay.interface import Reference
from halfcheck.spec.expectations import Expectations
from halfcheck.tensors.store import TensorStore, is_zero
from halfcheck.tensors.values import norm

SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal


@dataclass
class GradientAnalysis:
    """The applied gradient of one step, and its diagnosis."""

    records: list[StepRecord]
    expected: Expectations
    fp32: Fp32Step
    progress: Callable[[str], None]
    doubted: set[str]
    """The weights that are not to be judged."""
    earlier_noise: StepNoise | None = None

    @property
    def recorded(self) -> Gradients:
        """The gradients of rank 0."""
        assert self.records[0].gradients
        return self.records[0].gradients

    @cached_property
    def applied(self) -> TensorStore:
        """Each weight's flattened gradient, joined from all ranks. For a script, it is a sketch."""
        if self.records[0].loop:
            return sketches.applied(self.records)
        ranks = [record.gradients.shards for record in self.records if record.gradients]
        return shards.join(ranks, self.records[0].weights.shapes)

    @cached_property
    def unclipped(self) -> dict[str, torch.Tensor]:
        """The same from before any clipping. An engine shows only the clipped gradient, which is scaled back here."""
        applied, limit, true_norm = dict(self.applied), self.expected.clip_norm, self.fp32.result.norm
        applied_norm = math.hypot(*map(norm, applied.values()))
        if limit is None or not (true_norm > limit and applied_norm):
            return applied
        return {name: gradient * (true_norm / applied_norm) for name, gradient in applied.items()}

    @cached_property
    def unseen(self) -> set[str]:
        return self.doubted.union(*(record.gradients.unseen for record in self.records if record.gradients))

    def is_empty(self, name: str) -> bool:
        """Tell whether no gradient at all was applied to this weight."""
        return name not in self.applied or is_zero(self.applied.kept[name])

    @property
    def was_dropped(self) -> bool:
        """The gradient's norm overflows, and the stack has clipped it to zero, just as plain PyTorch does."""
        return self.fp32.norm_overflows and all(map(self.is_empty, self.applied))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(
            self.expected,
            self.fp32.reference,
            self.fp32.result,
            self._applied_gradient,
            self.progress,
            has_other_cause=lambda: self._obvious_weighting is not None,
        )

    def findings_of(self, diagnosis: Diagnosis) -> list[Finding]:
        """Return what is wrong with the gradient, and with the norm that the framework reports for it."""
        # Clipping hides a wrong factor from the gradient, but not from the norm.
        if self._reported_norm is None or self.expected.clip_norm is None:
            return diagnosis.findings
        return diagnosis.findings + diagnosis.of_norm(self._reported_norm)

    def diagnose_against(self, reference: Reference, has_other_cause: bool = False) -> Diagnosis:
        """Return the diagnosis of the same applied gradient against another objective."""
        applied = self._applied_gradient
        return Diagnosis(self.expected, reference, reference.run(), applied, self.progress, lambda: has_other_cause)

    @cached_property
    def other_weighting(self) -> tuple[Weighting, list[Finding]] | None:
        """The weighting whose gradient was applied in place of the true one, and what is wrong even against that."""
        return self._obvious_weighting or self._find_weighting(hasty=False)

    @cached_property
    def _obvious_weighting(self) -> tuple[Weighting, list[Finding]] | None:
        return self._find_weighting(hasty=True)

    def _find_weighting(self, hasty: bool) -> tuple[Weighting, list[Finding]] | None:
        """A hasty search rejects a weighting that is far off without drawing all noise samples."""
        for weighting in weightings.guesses(self.records, self.expected, self.fp32.reference):
            found = self.diagnose_against(weighting.reference, has_other_cause=hasty).findings
            if not found or (weighting.may_have_second_cause and UNEXPLAINED not in found[0].signature):
                return weighting, found
        return None

    @property
    def _reported_norm(self) -> float | None:
        """The norm that the framework reports, if there is a true one in fp32 to hold it against."""
        return None if self.unseen or self.fp32.norm_overflows else self.recorded.reported_norm

    @cached_property
    def _applied_gradient(self) -> AppliedGradient:
        first, tensors = self.records[0], {}
        for name, shape in first.weights.shapes.items():
            if name in self.applied or name in self.fp32.result.gradients:
                values = self.applied.kept.get(name)
                if values is None:
                    values = torch.zeros(self.fp32.result.gradients.kept[name].numel(), device="cpu")
                element_slack = self.recorded.element_slack.get(name)
                tensors[name] = Recovered(values, self._slack(name, shape), slacks=element_slack)
        next_scale = first.scale.after or first.loss_scale
        return AppliedGradient(
            step=first.number,
            tensors=tensors,
            scale=first.loss_scale,
            next_scale=next_scale,
            earlier_noise=self.earlier_noise,
            reported_norm=self._reported_norm,
        )

    def _slack(self, name: str, shape: torch.Size) -> float:
        if name in self.unseen:
            return math.inf
        # Kernels may flush subnormal numbers, even in a gradient that was observed.
        return self.recorded.slack.get(name, SMALLEST_NORMAL * math.sqrt(shape.numel() + 1))
