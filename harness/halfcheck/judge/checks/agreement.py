"""Bitwise comparisons of records: between ranks, and between a resumed run and one that never stopped."""

from collections.abc import Iterator

import torch

from halfcheck.judge.checks import scaler
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import RankState


def ranks_agree(facts: Facts) -> Iterator[Finding]:
    step, parted = facts.after, False
    for rank, record in enumerate(step.records[1:], 1):
        for name, parameter, words in _differences(
            record, step.first, "rank 0", ("skipped", "scale", "lrs", "tensors")
        ):
            yield Finding("ranks", (name,), step.number, words, rank, parameter)
            parted |= name == "masters_differ"
    if parted and step.number and facts.case.policy.masters and not facts.skipped:
        yield from _never_reached(facts)


def _never_reached(facts: Facts) -> Iterator[Finding]:
    """DDP reduces nothing while it waits for a gradient that never comes, so that may be why the ranks have parted."""
    before, after = facts.before.tensors[MASTER], facts.after.tensors[MASTER]
    rates = {name: lr for (_, names), lr in zip(facts.groups, facts.before.first.lrs, strict=True) for name in names}
    for name, gradient in facts.true.gradients.items():
        would_show = not torch.equal(before[name], before[name] - rates[name] * gradient)
        if would_show and torch.equal(before[name], after[name]):
            message = "the loss depends on it, yet no gradient reached it"
            yield Finding("gradient", ("no_gradient",), facts.number, message, 0, name)


def resumed_run_agrees(facts: Facts) -> Iterator[Finding]:
    resumed, unbroken, bitwise = facts.after, facts.unbroken, facts.case.policy.bitwise_resume
    loaded = resumed.number == facts.case.scenario.save_after  # no step has been taken or skipped since
    what = ("scale", "lrs", *(() if loaded else ("skipped",)), *(("tensors",) if loaded or bitwise else ()))
    new_scale = scaler.scale_of_a_new_scaler(facts.case, facts.history[(facts.case.scenario.save_after or 0) + 1 :])
    for rank, (record, other) in enumerate(zip(resumed.records, unbroken, strict=False)):
        for name, parameter, words in _differences(record, other, "the run that never stopped", what):
            when = "straight after loading" if loaded else "after resuming"
            as_if = "new_scaler" if name == "scale_differs" and record.scale == new_scale else None
            yield Finding("resume", (name,), resumed.number, f"{when}, {words}", rank, parameter, as_if=as_if)


def _differences(
    record: RankState, other: RankState, whose: str, what: tuple[str, ...]
) -> Iterator[tuple[str, str | None, str]]:
    for key in ("skipped", "scale", "lrs"):
        if key in what and getattr(record, key) != getattr(other, key):
            yield (
                f"{key}_differs",
                None,
                f"{key} is {getattr(record, key)}, and {getattr(other, key)} on {whose}",
            )
    if "tensors" not in what:
        return
    for kind, name in record.digests | other.digests:
        if record.digests.get((kind, name)) != other.digests.get((kind, name)):
            yield (
                "masters_differ" if kind == MASTER else "moments_differ",
                name,
                f"its {kind} differs from {whose}",
            )
    for name in record.counts | other.counts:
        if (own := record.counts.get(name, 0)) != (theirs := other.counts.get(name, 0)):
            yield "counts_differ", name, f"its step count is {own}, and {theirs} on {whose}"
