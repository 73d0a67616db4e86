"""The update check: given the gradient that was applied, all else is what the fp32 optimizer gives."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers import rule_for
from halfcheck.spec.state_kinds import MASTER, MOMENTS
from halfcheck.suite.recording.records import RECEIVED
from halfcheck.tensors import store


def nothing_has_moved(facts: Facts) -> Iterator[Finding]:
    """Before the first step, the masters are the workload's weights and the optimizer's state is zero."""
    step, weights = facts.after, facts.model.weights

    def finding(signature: str, name: str, message: str) -> Finding:
        dummy = step.first.counts[name] == 1 if signature == "counted_at_start" else _took_a_dummy_step(facts, name)
        message, as_if = f"before any step, {message}", "dummy_step" if dummy else None
        return Finding("update", (signature,), 0, message, 0, name, as_if=as_if)

    for name, value in step.tensors[MASTER].kept.items():
        if not store.equal(value, weights.kept[name]):
            off = (store.load(value).float() - weights[name]).abs().max().item()
            yield finding("moved_at_start", name, f"its master is off by {off:.3g}")
    for name, count in step.first.counts.items():
        if count:
            yield finding("counted_at_start", name, f"its step count is {count}")
    for kind, name, value in step.state():
        if kind in MOMENTS and not store.is_zero(value):
            yield finding("moved_at_start", name, f"its {kind} is not zero")


def _took_a_dummy_step(facts: Facts, name: str) -> bool:
    """Tell whether a parameter's state is what one step on a zero gradient gives."""
    tensors = facts.after.tensors
    for (settings, names), scheduled in zip(facts.groups, facts.after.first.lrs, strict=True):
        if facts.has_twin:
            return name in tensors[RECEIVED] and not tensors[RECEIVED][name].any()
        rule = rule_for(settings)
        if name in names and all(name in tensors[slot] for slot in rule.slots):
            before = {MASTER: facts.model.weights[name]}
            after = {kind: tensors[kind][name] for kind in (MASTER, *rule.slots)}
            # A scheduler may have set its rate before that step or after it.
            readings = (rule.recover(lr, 1, before, after) for lr in (settings.lr, scheduled))
            return any(not each.wrong and store.load(each.gradient).double().norm() <= each.slack for each in readings)
    return False


def state_is_finite(facts: Facts) -> Iterator[Finding]:
    if facts.spoiled and not facts.found("skip"):
        kind, name = facts.spoiled
        yield _finding(facts, "not_finite", name, f"its {kind} is not finite after a healthy step")


def follows_the_optimizer(facts: Facts) -> Iterator[Finding]:
    for name, update in facts.updates.items():
        if update.count != update.expected_count:
            yield _finding(
                facts, "step_count", name, f"its step count is {update.count}, expected {update.expected_count}"
            )
        for kind, (error, allowed) in update.recovered.wrong.items():
            message = f"its {kind} is off by {error:.3g} from the fp32 optimizer's; rounding explains {allowed:.3g}"
            if kind == MASTER and update.recovered.within_a_spacing and facts.case.policy.rounding == "nearest":
                message += '. If the optimizer rounds at random, declare Policy(rounding="stochastic")'
            yield _finding(facts, "wrong_master" if kind == MASTER else "wrong_moment", name, message)
    for name, value in facts.after.tensors[MASTER].kept.items():
        if name not in facts.model.trainable and not store.equal(value, facts.model.weights.kept[name]):
            yield _finding(facts, "frozen_moved", name, "it is frozen, yet it changed")


def rounding_is_unbiased(facts: Facts) -> Iterator[Finding]:
    """Rounding at random lets any one weight stay where it is, but together they have to move as in fp32."""
    for name, bias in facts.biases.items():
        if not abs(bias.shortfall) <= bias.allowed:
            message = (
                f"so far the weights have moved by {bias.due - bias.shortfall:.4g} spacings of their dtype in all, "
                f"where rounding at random gives {bias.due:.4g}, give or take {bias.allowed:.3g}"
            )
            yield Finding("update", ("biased_rounding",), facts.number, message, 0, name)


def _finding(facts: Facts, signature: str, parameter: str, message: str) -> Finding:
    return Finding("update", (signature,), facts.number, message, 0, parameter)
