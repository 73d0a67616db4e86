"""Everything that is known about one step. Checks read it, and each costly fact is computed once, on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from halfcheck.judge.cost.assessment import Assessment, assess
from halfcheck.judge.cost.places import CostUnknown
from halfcheck.judge.evidence import Evidence, Fp32Step
from halfcheck.judge.gradient.analysis import GradientAnalysis
from halfcheck.judge.gradient.products import StepNoise
from halfcheck.judge.verdict import Finding
from halfcheck.record.loop import REPEATS, Loop
from halfcheck.record.step import StateChange, StepRecord
from halfcheck.spec.expectations import Expectations
from halfcheck.spec.precision import is_finite
from halfcheck.tensors.store import TensorStore

# A check of a script's loop that finds one of these has already measured what is wrong with the gradient.
GRADIENT_IS_WRONG = ("left_over", "not_unscaled", "unscaled_loss", "growth", "backoff", "wrong_scaler", "uneven_ranks")


@dataclass(frozen=True)
class PastStep:
    """A step that has been judged. Its records no longer hold tensors."""

    records: list[StepRecord]
    expected: Expectations
    overflowed: bool = False
    """The step was skipped, or should have been."""
    scaler_restarted: bool = False
    """The scaler started anew after this step."""

    @property
    def first(self) -> StepRecord:
        return self.records[0]


@dataclass
class Facts:
    """What a check is given: the evidence for one step, and all that came before it."""

    evidence: Evidence
    history: Sequence[PastStep] = ()
    """The steps that have been judged, of every optimizer."""
    earlier_findings: Sequence[Finding] = ()
    """What was found before this step."""
    warnings: Sequence[Finding] = ()
    """The warnings so far, those of this step among them."""
    last_applied: TensorStore = field(default_factory=TensorStore)
    """The gradient of this optimizer's last step. It is kept only where an engine clears gradients out of sight."""
    earlier_noise: StepNoise | None = None
    """The noise samples of the last step of this optimizer whose gradient was judged."""
    unbroken: list[StepRecord] = field(default_factory=list)
    """In a resumed run, the records of this step from the run that never stopped."""
    progress: Callable[[str], None] = lambda _: None
    findings: list[Finding] = field(default_factory=list)
    """What the checks so far have found in this step."""
    doubted: set[str] = field(default_factory=set)
    """The weights whose gradient differs from the replayed one, where something may have changed it by right."""
    gaps: list[str] = field(default_factory=list)
    """What the checks have had to leave unjudged in this step."""

    @property
    def records(self) -> list[StepRecord]:
        return self.evidence.records

    @property
    def first(self) -> StepRecord:
        """The record of rank 0."""
        return self.records[0]

    @property
    def number(self) -> int:
        return self.first.number

    @property
    def expected(self) -> Expectations:
        return self.evidence.expected

    @property
    def fp32(self) -> Fp32Step:
        assert self.evidence.fp32, "only a check of single steps can ask for the replay"
        return self.evidence.fp32

    @property
    def loop(self) -> Loop:
        """The loop of rank 0, for checks that apply only where there is one."""
        assert self.first.loop
        return self.first.loop

    @property
    def scale(self) -> float:
        return self.first.loss_scale

    @property
    def at_place(self) -> str:
        """Words such as " at train.py:25" to follow "the step". They are empty in the suite, which has no script."""
        return f" at {self.first.loop.place}" if self.first.loop else ""

    @property
    def in_the_step(self) -> str:
        """Words that end a message with the step's place, if it has one."""
        if not self.first.loop:
            return ""
        return f", in the step{self.at_place}" + (", after a checkpoint was loaded" if self.first.checkpoint else "")

    @property
    def tags(self) -> tuple[str, ...]:
        """The circumstances of this step, as tags for a finding."""
        clipping = self.expected.clip_norm is not None or bool(self.first.loop and self.first.loop.clips)
        circumstances = {"after_load": self.first.checkpoint is not None, "clipping": clipping}
        return tuple(tag for tag, holds in circumstances.items() if holds)

    @cached_property
    def earlier(self) -> list[PastStep]:
        """This optimizer's earlier steps, without step 0."""
        own = (past for past in self.history if past.first.optimizer.number == self.first.optimizer.number)
        return [past for past in own if 0 < past.first.number < self.number]

    @property
    def steps(self) -> list[list[StepRecord]]:
        """The records of this optimizer's steps up to and including this one, by step and rank."""
        return [*(past.records for past in self.earlier), self.records]

    @property
    def skipped(self) -> bool:
        return any(record.update.skipped for record in self.records)

    @property
    def has_injected_inf(self) -> bool:
        return any(record.has_injected_inf for record in self.records)

    @property
    def is_repeated(self) -> bool:
        """halfcheck has put an earlier step's gradient in the place of this one's."""
        return bool(self.first.loop and self.first.loop.provoked in REPEATS)

    @property
    def has_bypassed_scaler(self) -> bool:
        """A script was found to step without its scaler, which explains why it takes a step that overflows."""
        return bool(self.first.loop) and any("not_unscaled" in each.signature for each in self.earlier_findings)

    @property
    def may_skip(self) -> bool:
        """Some value could have overflowed in half precision."""
        return self.has_injected_inf or self.fp32.may_skip

    @property
    def first_change(self) -> StateChange | None:
        return next(filter(None, (record.update.first_change for record in self.records)), None)

    @property
    def first_non_finite(self) -> StateChange | None:
        return next(filter(None, (record.update.first_non_finite for record in self.records)), None)

    @cached_property
    def took_an_overflow(self) -> bool:
        """The stack promises to skip a step that overflows, and has taken one."""
        if self.skipped or not self.expected.skips_overflows:
            return False
        if self.first_non_finite:
            return self.may_skip
        return self.expected.planned_overflow and self.fp32.must_skip

    @property
    def overflowed(self) -> bool:
        """The step was skipped, or should have been."""
        return self.skipped or self.took_an_overflow

    @property
    def was_applied(self) -> bool:
        """The step was taken, and has an update that can be judged."""
        return not (self.overflowed or self.first_non_finite)

    @cached_property
    def applied_an_overflow(self) -> bool:
        """The backward passes overflowed, and the script has made the gradient finite and taken the step."""
        loop = self.first.loop
        if not (loop and (loop.edit or loop.clips) and self.first.gradients and self.was_applied):
            return False
        return not all(map(is_finite, self.gradient.applied.values()))

    @cached_property
    def has_gradient(self) -> bool:
        """The step applied a gradient that can be held against the true one, and that is not yet known to be wrong."""
        gradients = self.first.gradients
        if not (gradients and self.first.passes and self.was_applied) or self.has_injected_inf or self.is_repeated:
            return False
        if self.found(*GRADIENT_IS_WRONG) or self.replayed_other_weights or self.applied_an_overflow:
            return False
        if self.doubted and self.doubted >= self.first.weights.shapes.keys():
            return False
        return not (self.fp32.must_skip or self.gradient.was_dropped)

    @property
    def replayed_other_weights(self) -> bool:
        """The layers ran on stale weights that the replay does not have. A script's tape has the very ones it used."""
        unknown = any(finding.check == "cast" and not finding.as_if for finding in self.findings)
        return unknown and not self.first.loop

    @cached_property
    def gradient(self) -> GradientAnalysis:
        return GradientAnalysis(self.records, self.expected, self.fp32, self.progress, self.doubted, self.earlier_noise)

    @cached_property
    def rounding(self) -> Assessment | None:
        """How far rounding has put a right gradient from that of the same script wholly in fp32, on one step."""
        if not (self.evidence.costs and self.has_gradient) or self.found_in("gradient"):
            return None
        applied = {name: x for name, x in self.gradient.unclipped.items() if name not in self.gradient.unseen}
        try:
            return assess(self.evidence.costs, applied, self.first.weights.shapes)
        except CostUnknown as error:
            self.gaps.append(f"what rounding costs: {error}")
            return None

    def finding(self, signature: str, message: str, parameter: str | None = None, **more: Any) -> Finding:
        """Return a finding about this step. The judge fills in the column of the check that yields it."""
        fields: dict[str, Any] = {"step": self.number} | more
        return Finding("", (signature,), message=message, parameter=parameter, **fields)

    def found(self, *signatures: str) -> bool:
        """Tell whether a check has found any of these in this step."""
        return any(name in signatures for finding in self.findings for name in finding.signature)

    def found_in(self, *columns: str) -> bool:
        """Tell whether a check of any of these columns has found something in this step."""
        return any(finding.check in columns for finding in self.findings)

    def set_aside(self, weights: set[str]) -> None:
        """Have the gradient analysed anew, without these weights."""
        self.doubted |= weights
        self.close()
        del self.gradient
        del self.has_gradient

    def close(self) -> None:
        """Let go of this step's tensors now. The analysis is part of a reference cycle, which would keep them."""
        if "gradient" in vars(self):
            vars(self.gradient).clear()
