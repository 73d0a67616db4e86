"""The figures of a verdict: all that it says about the steps besides its findings."""

from collections.abc import Sequence

from halfcheck.judge import half_weights
from halfcheck.judge.facts import Facts, PastStep
from halfcheck.judge.sensitivity import Sensitivity
from halfcheck.judge.verdict import Point, RoundingCost, Verdict

REROUTED = (
    "the model makes discrete choices and this stack's forward pass rounds unlike plain PyTorch's, "
    "so the budget also covers near ties that fall the other way"
)


class Measurements:
    """Adds a point to the verdict for each step, and keeps track of how much the checks could have seen."""

    def __init__(self, verdict: Verdict) -> None:
        self.sensitivity = Sensitivity()
        self.saw_gradient = False
        """A wrong gradient would have shown in some step."""
        self._verdict = verdict
        self._saw_update = False

    def add_loss(self, facts: Facts) -> Point:
        point = Point(len(self._verdict.points) + 1, _loss(facts))
        self._verdict.points.append(point)
        return point

    def add_step(self, facts: Facts) -> None:
        point = self.add_loss(facts)
        point.skipped = facts.overflowed
        point.scale = None if facts.first.scale.before is None else facts.scale
        point.fp32_loss = facts.fp32.replayed.loss if facts.fp32.replayed else None
        if not facts.was_applied:
            return
        self._add_update(facts)
        if facts.has_gradient:
            point.budget_used = facts.gradient.diagnosis.settled.used
            self._add_gradient(facts)
        elif facts.first.gradients and facts.fp32.replayed and facts.gradient.was_dropped:
            self.saw_gradient = True  # fp32 applies none of it either
        elif facts.first.gradients and facts.replayed_other_weights:
            self._verdict.leave_behind_known_issue("the gradient of the steps that ran on stale weights")

    def conclude(self, history: Sequence[PastStep]) -> None:
        self.sensitivity.conclude(self._verdict)
        self._verdict.blind = not self._saw_update
        shares = []
        for number in {past.first.optimizer.number for past in history}:
            steps = [past.records for past in history if past.first.optimizer.number == number and past.first.number]
            if (share := half_weights.swallowed(steps)) is not None:
                shares.append(share)
        self._verdict.swallowed = max(shares, default=None)

    def _add_update(self, facts: Facts) -> None:
        update = facts.first.update
        self._saw_update |= any(record.update.visible for record in facts.records)
        biases = half_weights.biases_so_far(facts.steps).values()
        self._saw_update |= any(bias.due > 2 * bias.allowed for bias in biases)
        # Where a framework hands on an orthogonalized update in place of the gradient, that is all there is to judge.
        self.saw_gradient |= bool(update.orthogonalized)
        if facts.first.gradients is None:
            self.saw_gradient |= bool(update.visible)
            for name in facts.first.weights.shapes:
                self.sensitivity.note(name, judged=name in update.visible)

    def _add_gradient(self, facts: Facts) -> None:
        diagnosis, true = facts.gradient.diagnosis, facts.fp32.result
        self.sensitivity.add(diagnosis, true.gradients.keys() - facts.gradient.unseen)
        self.saw_gradient |= bool(diagnosis.settled.judged.any())
        self._add_rounding(facts)
        if true.rerouted and REROUTED not in self._verdict.notes:
            self._verdict.notes.append(REROUTED)

    def _add_rounding(self, facts: Facts) -> None:
        costs, earlier = facts.evidence.costs, self._verdict.rounding
        distance = facts.rounding.distance if facts.rounding else None
        if costs and distance and distance.errors and not (earlier and earlier.worst > distance.worst):
            is_pinned = costs.survey.has_pins or costs.survey.has_choices
            self._verdict.rounding = RoundingCost(distance.whole, distance.worst, distance.worst_tensor, is_pinned)


def _loss(facts: Facts) -> float | None:
    """Return the stack's own value of the step's objective."""
    if not facts.first.loop:
        losses = [record.loss for record in facts.records if record.loss is not None]
    else:
        losses = [
            sum(weight * each.loss.value for weight, each in zip(weights, record.passes, strict=True))
            for weights, record in zip(facts.expected.loss_weights, facts.records, strict=True)
        ]
    return sum(losses) / len(losses) if losses else None
