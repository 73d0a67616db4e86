"""Judges a trace one step at a time, each from the strategy's own previous state."""

import copy
import math
import statistics
from collections.abc import Callable, Iterable
from functools import cache

from halfcheck import workloads
from halfcheck.case import Case
from halfcheck.judge import agreement, buffers, drift, dtypes, ranges, skips, update
from halfcheck.judge.gradient import UNEXPLAINED, GradientCheck
from halfcheck.judge.optimizer import Reading
from halfcheck.judge.reference import Pass, Reference
from halfcheck.judge.scaler import Scaler, ScalerCheck
from halfcheck.judge.schedule import ScheduleCheck
from halfcheck.judge.verdict import Finding, Point, Verdict
from halfcheck.trace import BUFFER, MASTER, Step


class Judge:
    def __init__(self, case: Case, progress: Callable[[str], None]) -> None:
        self.verdict = Verdict()
        self.stopped = False
        """A finding has left nothing sound to judge later steps from."""
        self._case, self._progress = case, progress
        self._reference = Reference(case)
        self._before: Step | None = None
        self._scaler = case.policy.scaler and ScalerCheck(Scaler.start(case.scenario.scaling, case.policy.scaler))
        groups = case.scenario.optimizer.split(self._reference.trainable)
        self._schedule = ScheduleCheck(case, [settings.lr for settings, _ in groups])
        self._applied = 0
        self._sensitivities: list[float] = []
        self._judged: dict[str, bool] = {}

    def fork(self) -> "Judge":
        """A judge that goes on from here on another trace, and adds to the same findings."""
        other = copy.copy(self)
        other.verdict = Verdict(self.verdict.ran, self.verdict.findings)
        other._scaler, other._schedule = copy.copy(self._scaler), copy.copy(self._schedule)
        return other

    def see(self, step: Step) -> None:
        scenario = self._case.scenario
        if scenario.free_after is not None and step.number > scenario.free_after:
            self.verdict.points.append(Point(step.number, step.loss))
            return
        try:
            update.require_complete(self._reference, step)
            if self._case.ranks > 1:
                self.stopped |= self.note("ranks", agreement.ranks(step))
            self.note("precision", dtypes.stored(self._reference, step))
            if not self.stopped:
                self._start(step) if self._before is None else self._step(self._before, step)
        except update.Incomplete as error:
            self.stopped |= self.note("run", [Finding("run", ("incomplete_record",), step.number, str(error))])
        self._before = step
        if not self.stopped:
            self._reference.load(step.tensors[MASTER], step.tensors[BUFFER])

    def note(self, check: str, findings: Iterable[Finding]) -> bool:
        """Keep the first finding of each signature. Returns whether there was any."""
        self.verdict.ran.add(check)
        firsts: dict[tuple[str, ...], Finding] = {}
        for finding in findings:
            firsts.setdefault(finding.signature, finding)
        self.verdict.findings += firsts.values()
        return bool(firsts)

    def expects_error(self) -> str | None:
        """Part of the message that the framework has declared it will raise on the next step, if any."""
        if not (self._scaler and self._before and self._scaler.scaler.exhausted):
            return None
        step = self._before.number + 1
        overflows = step <= self._case.scenario.steps and not _is_finite(self._reference.run(step))
        return self._scaler.scaler.policy.floor_error if overflows else None

    def conclude(self) -> None:
        """After a trace that ran to its end."""
        verdict = self.verdict
        if self._case.scenario.free_after is not None:
            if verdict.findings:
                verdict.notes.append("drift was not judged, since single steps were already wrong")
            else:
                drift.check(self._case, verdict)
        verdict.not_judged = [name for name, judged in self._judged.items() if not judged]
        verdict.sensitivity = statistics.median_low(self._sensitivities) if self._sensitivities else None
        if not verdict.findings and not any(self._judged.values()):
            why = "every budget was as large as its gradient" if self._applied else "every step was skipped"
            message = "; ".join([f"no gradient could be judged: {why}", *verdict.notes[:1]])
            self.note("run", [Finding("run", ("nothing_judged",), None, message)])

    def _start(self, step: Step) -> None:
        self.note("update", [*update.start(self._reference, step), *buffers.start(self._reference, step)])
        self._note_schedule(self._schedule.start(0, step.first.lrs))
        if self._scaler:
            self.note("scaler", self._scaler.start(0, step.first.scale))

    def _note_schedule(self, findings: list[Finding]) -> None:
        if findings or self._case.scenario.schedule:
            self.note("schedule", findings)

    def _step(self, before: Step, after: Step) -> None:
        reference, number = self._reference, after.number
        self._progress(f"judging step {number} of {self._case.scenario.steps}")
        reference.load(before.tensors[MASTER], before.tensors[BUFFER])
        reference.follow(after.first.seen)
        self.note("precision", dtypes.computed(reference, after))
        stale = self.note("cast", dtypes.cast(reference, after, fresh=not self._applied))
        if (error := self.expects_error()) is not None:
            message = f"an overflow at the floor should have raised {error!r}"
            self.note("scaler", [Finding("scaler", ("floor_passed",), number, message)])
        true, scale = reference.run(number), before.first.scale or 1.0
        must = not _is_finite(true)
        may = cache(lambda: scale > ranges.peaks(reference, number).safe_scale(self._case.dtype))
        if must and not self._case.scenario.is_guarded_by(self._case.policy):
            message = "the fp32 gradient is not finite either, and this strategy does not promise to skip such a step"
            self.stopped |= self.note("run", [Finding("run", ("diverged",), number, message)])
            return
        skipped, findings = skips.judge(before, after, must, may)
        self.note("skip", findings)
        point = Point(number, after.loss, true.loss, before.first.scale, skipped)
        self.verdict.points.append(point)
        if spoiled := skips.first_non_finite(after):
            message = f"its {spoiled[0]} is not finite after a healthy step"
            self.note(
                "update",
                [] if findings else [Finding("update", ("not_finite",), number, message, 0, spoiled[1])],
            )
            self.stopped = True
            return
        if skipped:
            self._explain_overflow(after, true, scale)
        else:
            self._applied += 1
            readings, findings = update.read(reference, true, before, after, self._applied)
            self.note("update", findings)
            if not stale:  # else the gradient was taken at other weights, and is wrong for that reason alone
                self._gradient(after, true, readings, point)
        if self._scaler:
            self.note("scaler", self._scaler.step(number, skipped, after.first.scale))
        self._note_schedule(self._schedule.step(number, skipped, after.first.lrs))

    def _gradient(self, after: Step, true: Pass, readings: dict[str, Reading], point: Point) -> None:
        reference, scales = self._reference, (point.scale or 1.0, after.first.scale or 1.0)
        check = GradientCheck(reference, after.number, true, readings, scales, self._progress)
        findings = check.applied()
        self.note("gradient", findings)
        fit = check.fit
        point.budget_used = fit.used
        # Proving one unexplained gradient wrong takes every noise sample, and the verdict is sealed by it.
        self.stopped |= any(finding.signature == (UNEXPLAINED,) for finding in findings)
        if after.first.grad_norm is not None and self._case.scenario.clip_norm is not None and not findings:
            self.note("gradient", check.norm(after.first.grad_norm))
        self.note("update", buffers.check(reference, true, after, check.evidence))
        if not findings and math.isfinite(fit.sensitivity):
            self._sensitivities.append(fit.sensitivity)
        for name, budget, size in zip(check.evidence.names, fit.budgets, fit.sizes, strict=True):
            self._judged[name] = self._judged.get(name, False) or bool(budget < size) or name not in true.gradients
        if self._applied == 1 and self._case.precision == "fp16" and not workloads.is_built_in(self._case.scenario):
            self.verdict.layers = ranges.layers(reference, after.number, scales[0])

    def _explain_overflow(self, step: Step, true: Pass, scale: float) -> None:
        for rank, record in enumerate(step.records):
            if where := record.seen.first_non_finite:
                self.verdict.notes.append(f"step {step.number} overflowed, first in {where} on rank {rank}")
                return
        sizes = {name: value.abs().max().nan_to_num(math.inf).item() for name, value in true.gradients.items()}
        name = max(sizes, key=sizes.__getitem__)
        self.verdict.notes.append(
            f"step {step.number} overflowed, though every module's output and its gradient were finite; "
            f"the largest weight gradient is that of {name}, {sizes[name] * scale:.3g} with the scale"
        )


def _is_finite(result: Pass) -> bool:
    return all(skips.is_finite(gradient) for gradient in result.gradients.values())
