"""Judges a script's steps as they come. Adding a check takes a function, and a line in one of the tables here."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from halfcheck.errors import NoReference
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.script import description, gradient, loop, scaler, state, whole_run
from halfcheck.judge.script.facts import AskRanks, Facts
from halfcheck.judge.script.whole_run import Steps
from halfcheck.judge.sensitivity import Sensitivity
from halfcheck.judge.verdict import SIGNATURES, Finding, Point, Verdict
from halfcheck.record.step import StepRecord
from halfcheck.spec.case import Case
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import TensorStore


def always(_: Facts) -> bool:
    return True


def has_ranks(facts: Facts) -> bool:
    return len(facts.records) > 1


def has_scaler(facts: Facts) -> bool:
    return facts.first.scaler is not None and not facts.found("not_unscaled")


def ranks_are_in_step(facts: Facts) -> bool:
    return not facts.found("skipped_differs")


def was_applied(facts: Facts) -> bool:
    return not any(record.skipped for record in facts.records) and not facts.spoiled


def has_gradient(facts: Facts) -> bool:
    """A gradient that is known to be wrong is not judged again."""
    spoilt = facts.has_injected_inf or facts.found("left_over", "not_unscaled", "unscaled_loss")
    return was_applied(facts) and bool(facts.first.passes) and not spoilt and facts.true.finite


# Each check, with the column that it shows to have run, and when it applies.
STEP: tuple[tuple[str | None, Callable[[Facts], Iterable[Finding]], Callable[[Facts], bool]], ...] = (
    ("ranks", state.ranks_agree, has_ranks),
    (None, loop.gradients_were_cleared, always),
    (None, loop.scale_is_taken_out, always),
    (None, loop.scale_is_taken_out_once, always),
    (None, loop.whole_loss_is_scaled, always),
    (None, loop.mean_is_taken_once, always),
    (None, loop.clipping_comes_after_unscaling, always),
    (None, loop.clipping_comes_after_own_unscaling, always),
    (None, loop.clipping_takes_the_whole_norm, has_ranks),
    ("skip", scaler.skips_are_right, lambda facts: ranks_are_in_step(facts) and not was_applied(facts)),
    (None, state.state_is_finite, always),
    ("precision", state.buffers_keep_their_bits, always),
    ("cast", state.weights_are_current, always),
    (None, state.checkpoint_was_loaded, always),
    (None, state.nothing_came_before, always),
    ("update", state.update_follows_the_gradient, lambda facts: was_applied(facts) and facts.first.updates.judged),
    ("update", state.muon_is_orthogonal, lambda facts: was_applied(facts) and bool(facts.first.moves)),
    ("gradient", gradient.gradient_is_true, has_gradient),
    ("scaler", scaler.scale_follows_the_steps, has_scaler),
    (None, scaler.scheduler_holds_on_a_skip, always),
    ("schedule", state.rates_keep_their_proportion, lambda facts: bool(facts.first.peak_rates)),
)
WHOLE_RUN = (
    whole_run.ranks_stay_together,
    whole_run.optimizer_holds_the_model,
    whole_run.gradients_reach_the_weights,
    whole_run.gradients_are_used,
    whole_run.own_clipping_comes_after_unscaling,
    whole_run.updates_survive_rounding,
    whole_run.some_step_is_taken,
)


class Judge:
    def __init__(self, ask: AskRanks, progress: Callable[[str], None]) -> None:
        self.verdict = Verdict()
        self.history: list[list[StepRecord]] = []
        self.case: Case | None = None
        """The first step, in the suite's terms."""
        self.stopped = False
        """Nothing sound is left to go on from, or proving more would take too long."""
        self._ask, self._progress = ask, progress
        self._sensitivity = Sensitivity()
        self._applied: dict[int, TensorStore] = defaultdict(TensorStore)
        self._saw_gradient = False

    @property
    def optimizers(self) -> list[Steps]:
        steps = defaultdict(list)
        for records in self.history:
            steps[records[0].optimizer].append(records)
        return list(steps.values())

    def see(self, records: list[StepRecord]) -> None:
        """Judge the next step, or raise `NoReference`."""
        first = records[0]
        facts = Facts(records, list(self.history), self._applied[first.optimizer], self._ask, self._progress)
        self.history.append([replace(record, gradients={}, moves={}) for record in records])
        self.case = self.case or facts.case
        if any((record.optimizer, record.shapes) != (first.optimizer, first.shapes) for record in records):
            raise NoReference("the ranks train different weights, and only data parallelism can be followed")
        for column, check, applies in STEP:
            if applies(facts):
                facts.findings += self._keep(check(facts))
                self.verdict.ran.update(filter(None, [column]))
        if not (first.skipped or facts.findings or facts.has_injected_inf or facts.true.finite):
            raise NoReference(f"the gradient of step {facts.number} is not finite in fp32 either: the script diverges")
        self._measure(facts)
        self.stopped = bool(facts.spoiled) or facts.found(UNEXPLAINED, "skipped_differs", "no_gradient")
        self.stopped |= any(whole_run.some_step_is_taken(self.optimizers[first.optimizer]))

    def conclude(self, provoking: bool) -> str | None:
        """Complete the verdict. If it can be neither right nor wrong, say why."""
        if not self.history:
            return "the script took no optimizer step after a backward pass"
        verdict, optimizers, last = self.verdict, self.optimizers, self.history[-1]
        for steps in optimizers:
            for own, latest in zip(steps[-1], last, strict=True):  # another optimizer's passes may have come later
                own.weights.reached |= latest.weights.reached
            for check in WHOLE_RUN:
                self._keep(check(steps))
        self._keep(whole_run.precision_is_as_asked(self.history))
        self._keep(() if verdict.findings else whole_run.any_weight_has_a_gradient(optimizers))
        self._sensitivity.conclude(verdict)
        verdict.swallowed = max(filter(None, map(whole_run.swallowed, optimizers)), default=None)
        verdict.notes += description.choices(optimizers, last, {name for x in verdict.findings for name in x.signature})
        verdict.not_tested += dict.fromkeys(description.gaps(optimizers, last[0], provoking))
        records = [record for each in self.history for record in each]
        if all(record.skipped for record in records):
            return f"the script skipped all of its {len(self.history)} steps"
        if not self._saw_gradient:
            why = "the optimizer does not get it from a backward pass"
            return f"no gradient could be judged: {why if any(x.unseen for x in records) else 'noise swallows it'}"
        if not any(record.changed and record.changed[0] == MASTER for record in records):
            return "no step changed a weight; raise the learning rate, or --steps"
        return None

    def _measure(self, facts: Facts) -> None:
        first = facts.first
        losses = [
            sum(weight * each.loss.value for weight, each in zip(weights, record.passes, strict=True))
            for weights, record in zip(facts.reference.weights, facts.records, strict=True)
        ]
        scale = facts.scale if first.scaler else None
        point = Point(len(self.history), sum(losses) / len(losses), None, scale, first.skipped)
        self.verdict.points.append(point)
        if "diagnosis" in vars(facts):
            point.fp32_loss, point.budget_used = facts.true.loss, facts.diagnosis.settled.used
            self._sensitivity.add(facts.diagnosis, facts.true.gradients.keys() - facts.unseen)
            self._saw_gradient |= bool(facts.diagnosis.settled.judged.any())
            self._applied[first.optimizer] = facts.applied if first.managed else TensorStore()
        # Where the framework hands on Muon's update in place of the gradient, that update is all there is to judge.
        self._saw_gradient |= bool(first.moves) or (has_gradient(facts) and facts.norm_overflows)

    def _keep(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keep and return the first finding of each kind."""
        firsts: dict[tuple[str, ...], Finding] = {}
        for finding in findings:
            assert set(finding.signature) <= set(SIGNATURES[finding.check]), f"add {finding.signature} to SIGNATURES"
            firsts.setdefault(finding.signature, finding)
        self.verdict.findings += firsts.values()
        return list(firsts.values())
