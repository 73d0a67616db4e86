"""Everything that is known about one step. Checks read it, and each costly fact is computed once, on demand."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from halfcheck.judge import drift, working
from halfcheck.judge.gradient import weightings
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED, Diagnosis
from halfcheck.judge.gradient.weightings import Weighting
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers import RULES, updates
from halfcheck.optimizers.rounding import Bias
from halfcheck.replay.interface import Expected, Inputs, Model, Reference, References, Result
from halfcheck.spec.case import Case
from halfcheck.spec.precision import is_finite
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER, MOMENTS
from halfcheck.suite.recording.records import RECEIVED, RankState, StepState, first_change
from halfcheck.tensors.store import TensorStore, parts


@dataclass(frozen=True)
class Past:
    """What later checks need to know about a step that has been judged. Step 0 is the start."""

    skipped: bool
    scale: float | None
    lrs: list[float]
    loss: float | None
    biases: dict[str | None, Bias] = field(default_factory=dict)
    new_scaler: bool = False
    """The scaler started anew after this step."""


@dataclass
class Facts:
    case: Case
    model: Model
    """The model as it was before this step: its weights are the masters from then."""
    references: References
    history: tuple[Past, ...]
    before: StepState
    """The previous record. For step 0 it is the same as `after`."""
    after: StepState
    progress: Callable[[str], None]
    unbroken: list[RankState] = field(default_factory=list)
    """In a resumed run, the records of this step from the run that never stopped."""
    findings: list[Finding] = field(default_factory=list)
    """What earlier checks have found in this step."""

    @property
    def number(self) -> int:
        return self.after.number

    @property
    def scale(self) -> float:
        """The loss scale that this step ran under."""
        return self.before.first.scale or 1.0

    @property
    def window(self) -> int:
        return self.case.scenario.window(self.number)

    @property
    def applied_before(self) -> int:
        """The number of earlier steps that were not skipped."""
        return sum(not past.skipped for past in self.history[1:])

    @property
    def groups(self) -> list[tuple[Optim, list[str]]]:
        return self.case.scenario.optimizer.split(self.model.trainable)

    def close(self) -> None:
        """Let go of this step's tensors now. The diagnosis refers back to the facts, which would keep them longer."""
        vars(self).clear()

    def found(self, check: str) -> bool:
        return any(finding.check == check for finding in self.findings)

    @cached_property
    def inputs(self) -> Inputs:
        return working.inputs(self.case, self.model, self.number, self.after)

    @cached_property
    def reference(self) -> Reference:
        return self.references.at(self.inputs)

    @cached_property
    def true(self) -> Result:
        return self.reference.run()

    @cached_property
    def must_skip(self) -> bool:
        """The fp32 gradient itself is not finite."""
        return not self.true.finite

    @cached_property
    def may_skip(self) -> bool:
        """Some value could have overflowed in half precision."""
        return self.must_skip or self.norm_overflows or self.scale > self.reference.peaks().safe_scale(self.case.dtype)

    @property
    def norm_overflows(self) -> bool:
        """Clipping sums squares that fp32 cannot hold. It may then drop the gradient, as torch's own does."""
        return self.case.scenario.clip_norm is not None and self.true.norm**2 > torch.finfo(torch.float32).max / 2

    @property
    def hides_gradient(self) -> bool:
        """A framework's own Muon may replace the gradient by its update before any optimizer sees it."""
        optimizer = self.case.scenario.optimizer
        return (optimizer.kind, optimizer.kernel) == ("muon", "own")

    @property
    def has_twin(self) -> bool:
        """No rule reads this optimizer backwards, so a twin of it judges the update."""
        return self.case.scenario.optimizer.kind not in RULES

    @cached_property
    def twin(self) -> dict[str, Expected]:
        gradients = self.after.tensors[RECEIVED]
        if self.hides_gradient:
            factor = Hypothesis(self.case.scenario.clip_norm).factor(self.true.norm)
            gradients = TensorStore({name: value * factor for name, value in self.true.gradients.items()})
        return self.references.update(self.before.tensors[MASTER], gradients, self.before.first.lrs)

    @cached_property
    def change(self) -> tuple[str, str] | None:
        """The kind and the parameter of the first thing that this step changed."""
        return first_change(self.before, self.after)

    @cached_property
    def spoiled(self) -> tuple[str, str] | None:
        """The kind and the parameter of the first master or moment that is no longer finite."""
        return next(((kind, name) for kind, name, x in self.after.state() if not all(map(is_finite, parts(x)))), None)

    @cached_property
    def skipped(self) -> bool:
        """The step was skipped or should have been, so it has no update to judge."""
        if self.after.first.skipped or self.must_skip:
            return True
        backed_off = (self.after.first.scale or 1.0) < self.scale
        if self.change:
            # A backoff with the masters untouched is a skip, whatever it left in state that did not exist before.
            kind, name = self.change
            created = kind in MOMENTS and name not in self.before.tensors[kind]
            return (bool(self.spoiled) or (created and backed_off)) and self.may_skip
        if self.after.first.counts:
            return True  # a count would have changed, whatever the gradient
        # If the framework and its scaler both call the step taken, the gradient check asks why nothing moved.
        dynamic = self.case.policy.scaler and self.case.scenario.scaling.mode == "dynamic"
        taken = dynamic and self.after.first.skipped is False and not backed_off
        return not taken and self.may_skip

    @cached_property
    def updates(self) -> dict[str, updates.Update]:
        if self.hides_gradient:
            return {}
        groups, stochastic = self.groups, self.case.policy.rounding == "stochastic"
        return dict(
            updates.read(groups, self.true.gradients, self.before, self.after, self.applied_before + 1, stochastic)
        )

    @cached_property
    def biases(self) -> dict[str | None, Bias]:
        """The bias of stochastic rounding over all steps so far: of each parameter and, under None, of them all."""
        if self.case.policy.rounding != "stochastic":
            return {}
        biases = dict(self.history[-1].biases)
        for name, update in self.updates.items() if not self.skipped else ():
            for key in (name, None):
                biases[key] = biases.get(key, Bias()) + update.recovered.bias
        return biases

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self._diagnose(self.reference, self.true, lambda: self._plain_weighting is not None)

    @cached_property
    def other_weighting(self) -> tuple[Weighting, list[Finding]] | None:
        """The weighting whose gradient was applied in place of the true one, and what is wrong even against that."""
        return self._plain_weighting or self._find_weighting(hasty=False)

    @cached_property
    def _plain_weighting(self) -> tuple[Weighting, list[Finding]] | None:
        return self._find_weighting(hasty=True)

    def _find_weighting(self, hasty: bool) -> tuple[Weighting, list[Finding]] | None:
        for other in weightings.others(self.case, self.window, self.reference.has_added_terms()):
            reference = self.references.at(replace(self.inputs, policy=other.policy, added_terms=other.added_terms))
            found = self._diagnose(reference, reference.run(), lambda: hasty).findings
            another_objective = other.policy.objective != self.case.policy.objective
            if not found or (another_objective and UNEXPLAINED not in found[0].signature):
                return other, found
        return None

    def _diagnose(self, reference: Reference, true: Result, no_kink: Callable[[], bool]) -> Diagnosis:
        applied = {name: update.recovered for name, update in self.updates.items()}
        scales = self.scale, self.after.first.scale or 1.0
        case = replace(self.case, scenario=replace(self.case.scenario, accumulation=self.window))
        return Diagnosis(case, self.model.exact, reference, self.number, true, applied, scales, self.progress, no_kink)

    @cached_property
    def drift(self) -> drift.Drift:
        """The drift of a free run that ends with this step."""
        return drift.measure(self.references, [*(past.loss for past in self.history[1:]), self.after.loss])
