"""Works out what one step did from the states before and after it: whether it was skipped, and what it applied."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from halfcheck.judge.evidence import Fp32Step
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.optimizers import RULES, deviations, half_state, rule_for
from halfcheck.optimizers.deviations import Deviation
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.record.step import Gradients, StateChange, StepCount, Update
from halfcheck.spec.case import Case
from halfcheck.spec.precision import HALF, is_finite
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER, MOMENTS, STEP_COUNT
from halfcheck.suite.reading import applied
from halfcheck.suite.recording.records import RECEIVED, StepState
from halfcheck.suite.references import TapedReferences
from halfcheck.tensors import store
from halfcheck.tensors.store import TensorStore


@dataclass
class Transition:
    """The change from one state of rank 0 to the next."""

    case: Case
    groups: list[tuple[Optim, list[str]]]
    before: StepState
    after: StepState
    fp32: Fp32Step
    references: TapedReferences
    applied_before: int
    """The number of earlier steps that were not skipped."""

    @property
    def hides_gradient(self) -> bool:
        return self.case.scenario.optimizer.is_own_muon

    @cached_property
    def readings(self) -> dict[str, applied.Reading]:
        """The gradient behind each weight's update."""
        if self.hides_gradient or not self._has_update:
            return {}
        stochastic = self.case.policy.rounding == "stochastic"
        used, count = self.fp32.result.gradients, self.applied_before + 1
        return dict(applied.read(self.groups, used, self.before, self.after, count, stochastic))

    def gradients(self) -> Gradients | None:
        if self.hides_gradient:
            return None
        gradients = Gradients(observed=False, reported_norm=self.after.first.grad_norm)
        for name, reading in self.readings.items():
            recovered = reading.recovered
            gradients.shards[name, 0, recovered.gradient.numel()] = recovered.gradient
            gradients.slack[name] = recovered.slack
            if recovered.slacks is not None:
                gradients.element_slack[name] = recovered.slacks
        return gradients

    def update(self) -> Update:
        """Return the record's part on the update. This steps the twin optimizer, so call it once."""
        update = Update(
            skipped=self.was_skipped,
            reported_skipped=self.after.first.skipped,
            first_change=self._first_change,
            first_non_finite=self._first_non_finite,
            measured=self._has_update,
        )
        for name, reading in self.readings.items():
            update.deviations += deviations.from_rule(name, reading.recovered)
            if reading.count != reading.expected_count:
                update.wrong_counts.append(StepCount(name, reading.count, reading.expected_count))
            if reading.recovered.visible:
                update.visible.add(name)
            if self.case.policy.rounding == "stochastic":
                update.biases[name] = reading.recovered.bias
        if self._has_update and self.case.scenario.optimizer.kind not in RULES:
            self._hold_against_the_twin(update)
        elif self._has_update and not self.case.policy.masters:
            update.lost_to_rounding = self._lost_to_rounding()
        return update

    @cached_property
    def was_skipped(self) -> bool:
        """A state does not say whether the optimizer ran, so this is inferred where the framework does not say so."""
        reported, change, fp32 = self.after.first.skipped, self._first_change, self.fp32
        if reported:
            return True
        backed_off = (self.after.first.scale or 1.0) < fp32.scale
        if change:
            # An overflow that leaves the masters alone is a skip, whatever it put in state that did not exist before.
            overflowed = fp32.must_skip or ((backed_off or bool(self._first_non_finite)) and fp32.may_skip)
            return change.is_new and overflowed
        if fp32.must_skip or self.after.first.counts:  # a count would have changed, whatever the gradient
            return True
        # If the framework and its scaler both call the step taken, the gradient check asks why nothing moved.
        dynamic = self.case.policy.scaler and self.case.scenario.scaling.mode == "dynamic"
        taken = dynamic and reported is False and not backed_off
        return not taken and fp32.may_skip

    @property
    def _has_update(self) -> bool:
        return not (self.was_skipped or self._first_non_finite or self.fp32.must_skip)

    @cached_property
    def _first_change(self) -> StateChange | None:
        """State that does not exist yet counts as zero."""
        for kind, name, new in self.after.state():
            old = self.before.tensors[kind].kept.get(name)
            if not (store.is_zero(new) if old is None else store.equal(old, new)):
                return StateChange(kind, name, is_new=old is None and kind in MOMENTS)
        for name, count in self.after.first.counts.items():
            if count != self.before.first.counts.get(name, 0):
                return StateChange(STEP_COUNT, name)
        return None

    @cached_property
    def _first_non_finite(self) -> StateChange | None:
        for kind, name, value in self.after.state():
            if not all(map(is_finite, store.parts(value))):
                return StateChange(kind, name)
        return None

    def _clipped_true_gradient(self, name: str) -> torch.Tensor:
        true = self.fp32.result
        return true.gradients[name] * Hypothesis(self.case.scenario.clip_norm).factor(true.norm)

    def _hold_against_the_twin(self, update: Update) -> None:
        before, after = self.before.tensors[MASTER], self.after.tensors[MASTER]
        gradients = self.after.tensors[RECEIVED]
        if self.hides_gradient:
            gradients = TensorStore({name: self._clipped_true_gradient(name) for name in self.fp32.result.gradients})
        twins = self.references.update(before, gradients, self.before.first.lrs, self.after.number)
        found: list[Deviation] = []
        for name, twin in twins.items():
            found += deviations.from_twin(name, before[name], after[name], twin)
            if twin.allowed < (twin.value - before[name]).norm().item():
                update.visible.add(name)
        if found and self.case.scenario.optimizer.kind == "muon":
            clipped, unscaled = self._how_treated_as_a_gradient(twins)
            found = [replace(each, clipped=clipped, unscaled=unscaled) for each in found]
        update.deviations += found

    def _how_treated_as_a_gradient(self, twins: dict[str, TwinWeight]) -> tuple[bool, bool]:
        """Tell whether the whole update is the twin's after clipping, after unscaling, or after both."""
        after, lr = self.after.tensors[MASTER], self.before.first.lrs[0]
        kept = 1 - lr * self.case.scenario.optimizer.weight_decay  # the decay is no part of that update
        before = {name: kept * self.before.tensors[MASTER][name] for name in twins}
        moves = {name: twin.value - before[name] for name, twin in twins.items()}
        norm, limit = math.hypot(*(move.norm() for move in moves.values())), self.case.scenario.clip_norm
        clip_factor = min(1, limit * lr / norm) if limit and norm else 1
        for clipped, unscaled in ((True, False), (False, True), (True, True)):
            factor = (clip_factor if clipped else 1) / (self.fp32.scale if unscaled else 1)
            errors = {name: (after[name] - before[name] - factor * move).norm() for name, move in moves.items()}
            if all(error <= factor * twins[name].allowed for name, error in errors.items()):
                return clipped, unscaled
        return False, False

    def _lost_to_rounding(self) -> dict[str, LostUpdate]:
        """Take each half weight's step again in fp32, to see how much of it is too small to change the weight."""
        found, tensors = {}, self.before.tensors
        for (settings, names), lr in zip(self.groups, self.before.first.lrs, strict=True):
            rule = rule_for(replace(settings, lr=lr))
            for name in names:
                if name not in self.fp32.result.gradients:
                    continue
                before = tensors[MASTER][name]
                if before.dtype not in HALF or not before.any():  # zeros swallow nothing yet
                    continue
                weight, gradient = before.float(), self._clipped_true_gradient(name)
                state = {slot: tensors[slot][name].float() for slot in rule.slots if name in tensors[slot]}
                count = max(self.readings[name].count, 1)
                rule.step(weight, -gradient if settings.maximize else gradient, state, count)
                found[name] = half_state.of_weight(before, weight)
        return found
