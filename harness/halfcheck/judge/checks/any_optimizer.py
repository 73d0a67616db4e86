"""The checks on what any optimizer has to do. They serve those for which halfcheck has no rule."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import UpdateTrial
from halfcheck.words import some


def weights_follow_their_gradient(facts: Facts) -> Iterator[Finding]:
    for trial in (trial for trial in _trials(facts) if trial.unmoved):
        message = (
            f"{_optimizer(facts)} leaves {some(trial.unmoved)} just the same for the gradient and for its opposite. "
            "Its step has to write to each weight in place"
        )
        yield facts.finding("never_moves", message, trial.unmoved[0])


def updates_descend(facts: Facts) -> Iterator[Finding]:
    if all(trial.climbs for trial in _trials(facts)) and _trials(facts):
        message = (
            f"{_optimizer(facts)} moves every weight along its gradient, and so raises the loss. Subtract the update "
            "or, if that is meant, set maximize=True in its groups"
        )
        yield facts.finding("climbs", message)


def weight_decay_has_an_effect(facts: Facts) -> Iterator[Finding]:
    for trial in (trial for trial in _trials(facts) if trial.ignored_decay):
        message = (
            f"{_optimizer(facts)} has a weight decay of {trial.ignored_decay:g}, and steps just as it does without"
        )
        yield facts.finding("decay_ignored", message)


def schedule_has_an_effect(facts: Facts) -> Iterator[Finding]:
    """Without a scheduler, an optimizer may well find its own rate."""
    if facts.loop.scheduler_position is not None and any(trial.ignores_rate for trial in _trials(facts)):
        message = (
            f"{_optimizer(facts)} steps just the same at twice the learning rate, so its scheduler has no effect. "
            'Read group["lr"] in each step'
        )
        yield facts.finding("rate_ignored", message)


def _trials(facts: Facts) -> list[UpdateTrial]:
    return [record.update.trial for record in facts.records if record.update.trial]


def _optimizer(facts: Facts) -> str:
    return f"the {facts.first.optimizer.kind} from {facts.first.optimizer.created_at}"
