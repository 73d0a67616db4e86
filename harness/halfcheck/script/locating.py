"""Has a script take one more step after a gradient that nothing explains, to name the place where it goes wrong."""

from contextlib import suppress
from dataclasses import replace

from halfcheck.errors import NoReference
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.verdict import Finding
from halfcheck.record.kernels import Culprit
from halfcheck.script.messages import Continue, ReplayRequest
from halfcheck.script.ranks import ScriptRanks, WouldDoHarm
from halfcheck.words import either

WITHOUT_CAUSE = {(UNEXPLAINED,), ("sign",)}
MOST_STEPS = 8  # of other optimizers, before the one with the wrong gradient has its turn again


def name_the_place(findings: list[Finding], ranks: ScriptRanks, optimizer: int) -> None:
    """Add the place to the first finding that has no cause. If the next step does not show one, nothing is added."""
    index = next((index for index, finding in enumerate(findings) if finding.signature in WITHOUT_CAUSE), None)
    if index is None:
        return
    with suppress(NoReference, WouldDoHarm):
        if culprit := _trace_next_step(ranks, optimizer):
            finding = findings[index]
            tags = (*finding.tags, "compiled") if culprit.is_compiled else finding.tags
            findings[index] = replace(finding, message=f"{finding.message}. {_describe(culprit)}", tags=tags)


def _trace_next_step(ranks: ScriptRanks, optimizer: int) -> Culprit | None:
    for _ in range(MOST_STEPS):
        ranks.resume(Continue(trace=True))
        records = ranks.next_step()
        if not records:
            break
        if records[0].optimizer.number == optimizer:
            return next(filter(None, ranks.ask([ReplayRequest("culprit")] * len(records))), None)
    return None


def _describe(culprit: Culprit) -> str:
    text = (
        f"It goes wrong in the backward pass of {either(culprit.readers[:3])}: in one more step, the gradient that "
        f"came in was right, and the one that went out was off by {100 * culprit.error:.3g}%"
    )
    if culprit.is_compiled:
        text += ". That is against the same graph run eagerly, so --eager should pass"
    return text
