"""The skip check: was this step skipped, should it have been, and did the skip leave all alone?"""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MOMENTS


def skips_are_right(facts: Facts) -> Iterator[Finding]:
    """A step must be skipped if its fp32 gradient is not finite, and may be if half precision could overflow."""
    if not facts.skipped:
        return
    says, change, spoiled = facts.after.first.skipped, facts.change, facts.spoiled

    def finding(name: str, message: str, parameter: str | None = None) -> Finding:
        return Finding("skip", (name,), facts.number, message, 0, parameter)

    if change:
        kind, name = change
        new = kind in MOMENTS and name not in facts.before.tensors[kind]
        if says:
            message = f"the step was skipped, yet its {kind} {'was created and is not zero' if new else 'changed'}"
            yield finding("state_created" if new else "state_moved", message, name)
        elif new:
            message = f"the step left the weights alone, but filled a new {kind} with values that are not zero"
            yield finding("state_created", message, name)
        else:
            result = f"its {spoiled[0]} is now not finite" if spoiled else f"its {kind} changed"
            message = f"the gradient was not finite, yet the step was taken: {result}"
            yield finding("not_skipped", message, (spoiled or change)[1])
    elif facts.may_skip:
        if says is False and (facts.must_skip or not facts.norm_overflows):
            yield finding("unreported", "the step was skipped, but the framework says that it was taken")
    elif says:
        yield finding("healthy_skipped", "the step was skipped, though nothing in it comes near overflow")
    else:
        yield finding("not_taken", "the step was healthy and not reported as skipped, yet it changed nothing")
