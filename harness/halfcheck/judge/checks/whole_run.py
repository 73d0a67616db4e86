"""The mistakes of a script that no single step proves. The facts are those of one optimizer's last step."""

from collections.abc import Iterator

from halfcheck.judge import half_weights
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.loop import Loop
from halfcheck.record.step import StepRecord
from halfcheck.spec.state_kinds import MASTER
from halfcheck.words import some

MOSTLY = 0.5


def optimizer_holds_the_model(facts: Facts) -> Iterator[Finding]:
    usages = [loop.usage for loop in _loops(facts.records)]
    if replaced := [name for name in facts.first.weights.shapes if all(name in each.replaced for each in usages)]:
        message = (
            f"the optimizer from {facts.first.optimizer.created_at} holds weights that the model has since replaced "
            f"({some(replaced)}), so {some(sorted(facts.loop.usage.unheld))} never train. Make the optimizer after "
            "the model is final"
        )
        yield facts.finding("replaced_weights", message, step=None)


def gradients_reach_the_weights(facts: Facts) -> Iterator[Finding]:
    detached, reached = facts.loop.usage.detached, _reached(facts)
    if cut := [name for name in facts.first.weights.shapes if name in detached and name not in reached]:
        message = (
            f"the loss depends on {some(cut)}, which the optimizer holds, but the graph is cut at "
            f"{detached[cut[0]]}, so no gradient gets there. To freeze weights, even for a while, use "
            "requires_grad_(False) or torch.no_grad()"
        )
        yield facts.finding("no_gradient", message, cut[0], step=None)


def some_weight_has_a_gradient(facts: Facts) -> Iterator[Finding]:
    """One optimizer may be idle on purpose, but not all of them."""
    if facts.earlier_findings or facts.findings or facts.records is not facts.history[-1].records:
        return  # the optimizer that stepped last speaks for all
    reached = _reached(facts)
    for record in (record for past in facts.history for record in past.records):
        if record.passes or (record.gradients and record.gradients.unseen) or reached & record.weights.shapes.keys():
            return
    message = (
        f"the backward pass at {facts.loop.usage.last_pass} reaches none of the weights that the optimizer from "
        f"{facts.first.optimizer.created_at} holds: the loss has been cut off from them, or they are frozen"
    )
    yield facts.finding("no_gradient", message, step=None)


def gradients_are_used(facts: Facts) -> Iterator[Finding]:
    """A script may throw away a bad batch now and then, but not on every step."""
    records = [records[0] for records in facts.steps]
    loops = _loops(records)
    if all(loop.discarded for loop in loops):
        discarded, kept = loops[0].discarded, records[0].passes
        message = (
            f"the gradient of {len(discarded)} of {len(discarded) + len(kept)} backward passes at {discarded[0]} is "
            f"cleared before the step at {loops[0].place} can use it. Call zero_grad() once for each step, before "
            "its first backward pass"
        )
        yield facts.finding("accumulation_lost" if kept else "cleared", message, step=None)


def updates_survive_rounding(facts: Facts) -> Iterator[Finding]:
    share, last = half_weights.swallowed(facts.steps), facts.first
    if share is not None and share > MOSTLY and not half_weights.rate_may_rise(facts.steps):
        dtypes = {dtype for (kind, _), dtype in last.precision.state.items() if kind == MASTER} - {"fp32"}
        message = (
            f"the optimizer from {last.optimizer.created_at} updates {' and '.join(sorted(dtypes))} weights, and "
            f"rounding swallows {share:.0%} of their update, even at the learning rate's peak of "
            f"{half_weights.peak_lr(facts.steps):g}. Keep the trained weights in fp32"
        )
        yield facts.finding("swallowed", message, next(iter(last.update.lost_to_rounding), None), step=None)


def _loops(records: list[StepRecord]) -> list[Loop]:
    return [record.loop for record in records if record.loop]


def _reached(facts: Facts) -> set[str]:
    """Return the weights that any loss has had a gradient for, also after this optimizer's last step."""
    return {name for loop in _loops(facts.history[-1].records) for name in loop.usage.reached}
