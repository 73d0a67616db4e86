"""The skip check: was this step skipped, should it have been, and did the skip leave all alone?"""

from collections.abc import Callable

import torch

from halfcheck.judge.verdict import Finding
from halfcheck.trace import MASTER, MOMENTS, Step


def first_change(before: Step, after: Step) -> tuple[str, str] | None:
    """The first kind and parameter that differ. State that does not exist yet counts as zero."""
    for kind in (MASTER, *MOMENTS):
        for name, new in after.tensors[kind].items():
            old = before.tensors[kind].get(name)
            if bool(new.any()) if old is None else not torch.equal(old, new):
                return kind, name
    moved = (name for name, count in after.first.counts.items() if count != before.first.counts.get(name, 0))
    return next((("step count", name) for name in moved), None)


def is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or all(bool(end.isfinite()) for end in tensor.aminmax())


def first_non_finite(step: Step) -> tuple[str, str] | None:
    tensors = ((kind, name, value) for kind in (MASTER, *MOMENTS) for name, value in step.tensors[kind].items())
    return next(((kind, name) for kind, name, value in tensors if not is_finite(value)), None)


def judge(before: Step, after: Step, must: bool, may: Callable[[], bool]) -> tuple[bool, list[Finding]]:
    """Returns whether the step counts as skipped.

    It `must` be where the fp32 gradient itself is not finite. It `may` be where some value in half
    precision could have overflowed: if such a step is taken after all, the gradient check judges it.
    """
    says, change = after.first.skipped, first_change(before, after)

    def finding(name: str, message: str, parameter: str | None = None) -> Finding:
        return Finding("skip", (name,), after.number, message, 0, parameter)

    if change and not says:
        spoiled = first_non_finite(after)
        if must and change[0] in MOMENTS and change[1] not in before.tensors[change[0]]:
            message = f"the step left the weights alone, but filled a new {change[0]} with values that are not zero"
            return True, [finding("state_created", message, change[1])]
        if must or (spoiled and may()):
            result = f"its {spoiled[0]} is now not finite" if spoiled else f"its {change[0]} changed"
            message = f"the gradient was not finite, yet the step was taken: {result}"
            return True, [finding("not_skipped", message, (spoiled or change)[1])]
        return False, []
    if change:
        new = change[0] in MOMENTS and change[1] not in before.tensors[change[0]]
        message = f"the step was skipped, yet its {change[0]} {'was created and is not zero' if new else 'changed'}"
        return True, [finding("state_created" if new else "state_moved", message, change[1])]
    if must or may():
        unreported = finding("unreported", "the step was skipped, but the framework says that it was taken")
        return True, [unreported] if says is False else []
    if says:
        return True, [finding("healthy_skipped", "the step was skipped, though nothing in it comes near overflow")]
    if after.first.counts:  # an optimizer that counts its steps would have changed, whatever the gradient
        return True, [finding("not_taken", "the step was healthy and not reported as skipped, yet it changed nothing")]
    return False, []
