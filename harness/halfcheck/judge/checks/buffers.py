"""The checks on buffers: none is rounded unless the policy says so, and rank 0's change as they do in fp32."""

from collections.abc import Iterator

import torch

from halfcheck.judge import working
from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient.comparison import Comparison
from halfcheck.judge.verdict import Finding
from halfcheck.suite.recording.records import BUFFER, StepState


def rounded_only_as_declared(facts: Facts) -> Iterator[Finding]:
    if facts.case.policy.may_round_buffers:
        return
    message = (
        f"the buffer was rounded to {facts.case.precision}, which the policy does not declare. "
        'Keep its values, or declare Policy(buffers="half")'
    )
    for rank, record in enumerate(facts.after.records):
        for name in working.rounded_buffers(facts.case, facts.model, record.observed):
            yield Finding("precision", ("buffer_rounded",), facts.number, message, rank, name)


def start_unchanged(facts: Facts) -> Iterator[Finding]:
    for name, got in facts.after.tensors[BUFFER].items():
        if (wanted := facts.model.buffers.get(name)) is not None and not _is_kept(facts, got, wanted):
            yield _finding(facts.after, name, got, wanted)


def change_as_in_fp32(facts: Facts) -> Iterator[Finding]:
    before = facts.model.buffers
    for name, got in facts.after.tensors[BUFFER].items():
        if (wanted := facts.true.buffers.get(name)) is None or _is_kept(facts, got, wanted):
            continue
        computed = got.is_floating_point() and wanted.is_floating_point() and got.shape == wanted.shape
        constant = name in before and torch.equal(wanted, before[name].to(wanted.dtype))
        if constant or not (computed and _within_noise(name, got.float(), wanted, facts.diagnosis.comparison)):
            yield _finding(facts.after, name, got, wanted)


def _is_kept(facts: Facts, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not wanted.is_floating_point():
        return got.dtype == wanted.dtype and torch.equal(got, wanted)
    # Whether it may be rounded is the subject of `rounded_only_as_declared`.
    return any(torch.equal(got.double(), wanted.to(to).double()) for to in (wanted.dtype, facts.case.dtype))


def _finding(step: StepState, name: str, got: torch.Tensor, wanted: torch.Tensor) -> Finding:
    message = f"the buffer is {_excerpt(got)}; fp32 gives {_excerpt(wanted)}"
    return Finding("update", ("buffer",), step.number, message, 0, name)


def _within_noise(name: str, got: torch.Tensor, wanted: torch.Tensor, comparison: Comparison) -> bool:
    error, floor = (got - wanted).norm().item(), comparison.floor * wanted.norm().item()
    return comparison.settle(lambda: error and error / (comparison.buffer_noise[name] + floor or float("nan")))


def _excerpt(value: torch.Tensor) -> str:
    return f"{value.dtype} {value.flatten()[:3].tolist()}{'...' if value.numel() > 3 else ''}"
