"""Adds each judged step of a script to its fingerprint, while the ranks still wait and can replay it."""

import math
from dataclasses import replace

from halfcheck.judge.evidence import Evidence
from halfcheck.judge.facts import Facts
from halfcheck.record.step import StepRecord
from halfcheck.replay import noise, short_sketch
from halfcheck.report.fingerprint import Fingerprint, StoredStep, TensorMark
from halfcheck.script.evidence import loop_of
from halfcheck.script.fingerprint import spread, steps, tensors
from halfcheck.script.options import ScriptOptions
from halfcheck.spec.precision import DTYPES, coarsest
from halfcheck.tensors.values import norm


class FingerprintCollector:
    """Takes steps until one is provoked, or is not finite: no other run is bound to agree with what follows."""

    def __init__(self, options: ScriptOptions) -> None:
        self.fingerprint = Fingerprint(
            seed=None,
            unwatched=options.skip,
            has_dropout=options.dropout,
            shapes={},
            frozen={},
            frozen_in="fp32",
            steps=[],
        )
        self._has_ended = False
        self._largest_updates: dict[str, float] = {}
        self._shakes: dict[str, float] = {}
        self._last_passes: list[tuple[str, float]] = []

    def add(self, evidence: Evidence, is_right: bool) -> None:
        """`is_right` says that the judge has found no fault in this step."""
        records = evidence.records
        self._has_ended |= any(record.summaries is None or loop_of(record).is_stuck for record in records)
        if self._has_ended:
            return
        step = steps.describe(evidence, self.fingerprint.unwatched)
        if not (step.weights and all(weight.before.is_finite for weight in step.weights.values())):
            self._has_ended = True
            return
        self._add_setup(records)
        assert evidence.fp32
        if math.isfinite(loss := evidence.fp32.result.loss):
            step.loss = loss
        if step.outcome == "taken":
            self._add_gradients(step, evidence, is_right)
        if step.outcome == "taken" and not _is_finite(step):
            step.outcome, self._has_ended = "not finite", True
        if step.outcome != "taken":
            _clear(step)
        self._add_shakes(step)
        self._append(step, records[0])

    def _add_setup(self, records: list[StepRecord]) -> None:
        fingerprint, summaries = self.fingerprint, [tensors.summaries_of(record) for record in records]
        if not fingerprint.steps:
            fingerprint.seed = summaries[0].seed
        for shapes in (records[0].weights.shapes, *(each.frozen_shapes for each in summaries)):
            fingerprint.shapes |= {name: list(shape) for name, shape in shapes.items()}
        fingerprint.frozen |= tensors.frozen_marks(records)
        fingerprint.frozen_in = coarsest({fingerprint.frozen_in, *summaries[0].frozen_dtypes})

    def _add_gradients(self, step: StoredStep, evidence: Evidence, is_right: bool) -> None:
        assert evidence.fp32
        true, applied = evidence.fp32.result, Facts(evidence).gradient.unclipped
        rounding, drift = spread.of_rounding(evidence, step.is_kinked), spread.of_drift(evidence, self._shakes)
        step.loss_noise = rounding.loss
        step.noise_samples, step.drift_samples = rounding.samples, drift.samples
        for name, weight in step.weights.items():
            weight.noise, weight.drift = rounding.gradients.get(name, 0.0), drift.gradients.get(name, 0.0)
            if name not in applied:
                continue
            weight.gradient = TensorMark.of(norm(applied[name]), short_sketch.shorten(applied[name]).numpy())
            if is_right and name in true.gradients:  # the judge may have needed many more samples to accept this error
                error = norm(applied[name] - true.gradients[name])
                weight.noise = max(weight.noise, error + weight.noise / noise.MARGIN)
        step.hand_factor = _hand_factor(step, evidence.records[0])

    def _add_shakes(self, step: StoredStep) -> None:
        """Two right runs differ by a part of their updates, and by the rounding of their weights."""
        for name, weight in step.weights.items():
            largest = self._largest_updates[name] = max(self._largest_updates.get(name, 0.0), weight.update.norm)
            rounding = noise.unit(DTYPES[step.computed_in]) * weight.before.norm
            weight.shake = self._shakes[name] = math.hypot(largest, rounding)

    def _append(self, step: StoredStep, record: StepRecord) -> None:
        """Optimizers that share their passes make one step, as they would if they were one with several groups."""
        passes = [(each.place, each.loss.value) for each in record.passes]
        last = self.fingerprint.steps[-1] if passes and passes == self._last_passes else None
        self._last_passes = passes
        if not (last and last.outcome == step.outcome and last.weights.keys().isdisjoint(step.weights)):
            self.fingerprint.steps.append(step)
            return
        for name, weight in step.weights.items():
            last.weights[name] = replace(weight, group=weight.group + len(last.groups))
        last.groups += step.groups


def _hand_factor(step: StoredStep, record: StepRecord) -> float:
    """Return the factor on the gradient's norm between the passes and the optimizer, apart from torch's clipping."""
    before = math.hypot(*(weight.gradient.norm for weight in step.weights.values() if weight.gradient))
    after = math.hypot(*(weight.received.norm for weight in step.weights.values() if weight.received))
    kept = math.prod(clip.kept for clip in loop_of(record).clips)
    return after / (before * kept) if step.edited_at and after and before * kept else 1.0


def _is_finite(step: StoredStep) -> bool:
    for weight in step.weights.values():
        marks = (weight.update, weight.gradient, weight.received, *weight.state.values())
        if not (all(mark.is_finite for mark in marks if mark) and math.isfinite(weight.noise + weight.descent)):
            return False
    return step.loss is not None and math.isfinite(step.hand_factor)


def _clear(step: StoredStep) -> None:
    """Keep only the weights from before a step that has changed nothing, or nothing that can be stored."""
    step.hand_factor = 1.0
    for name, weight in step.weights.items():
        no_update = TensorMark.of(0.0, 0 * weight.before.sketch, weight.before.checksum)
        cleared = replace(weight, update=no_update, gradient=None, received=None, state={})
        step.weights[name] = replace(cleared, descent=0.0, noise=0.0, drift=0.0)
