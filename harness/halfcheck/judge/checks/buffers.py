"""The checks on buffers: none is rounded unless that was declared, and they change as they do in fp32."""

from collections.abc import Iterator

import torch

from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient.comparison import Comparison
from halfcheck.judge.verdict import Finding
from halfcheck.spec.precision import name_of


def buffers_keep_their_bits(facts: Facts) -> Iterator[Finding]:
    if facts.expected.may_round_buffers:
        return
    message = f"the buffer was rounded to {name_of(facts.expected.dtype)}"
    if facts.first.loop:
        message += " by the framework, and the model goes on to compute with it in fp32"
    else:
        message += ', which the policy does not declare. Keep its values, or declare Policy(buffers="half")'
    for record in facts.records:
        for name in record.precision.rounded_buffers:
            yield facts.finding("buffer_rounded", message, name, rank=record.rank)


def buffers_start_unchanged(facts: Facts) -> Iterator[Finding]:
    assert facts.first.buffers
    before, after = facts.first.buffers
    for name, got in after.items():
        if name in before and not _is_kept(facts, got, before[name]):
            yield _finding(facts, name, got, before[name])


def buffers_change_as_in_fp32(facts: Facts) -> Iterator[Finding]:
    assert facts.first.buffers
    before, after = facts.first.buffers
    for name, got in after.items():
        wanted = facts.fp32.result.buffers.get(name)
        if wanted is None or _is_kept(facts, got, wanted):
            continue
        computed = got.is_floating_point() and wanted.is_floating_point() and got.shape == wanted.shape
        constant = name in before and torch.equal(wanted, before[name].to(wanted.dtype))
        comparison = facts.gradient.diagnosis.comparison
        if constant or not (computed and _within_noise(name, got.float(), wanted, comparison)):
            yield _finding(facts, name, got, wanted)


def _is_kept(facts: Facts, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not wanted.is_floating_point():
        return got.dtype == wanted.dtype and torch.equal(got, wanted)
    # Whether it may be rounded is the subject of `buffers_keep_their_bits`.
    return any(torch.equal(got.double(), wanted.to(to).double()) for to in (wanted.dtype, facts.expected.dtype))


def _finding(facts: Facts, name: str, got: torch.Tensor, wanted: torch.Tensor) -> Finding:
    return facts.finding("buffer", f"the buffer is {_excerpt(got)}; fp32 gives {_excerpt(wanted)}", name, rank=0)


def _within_noise(name: str, got: torch.Tensor, wanted: torch.Tensor, comparison: Comparison) -> bool:
    error = (got - wanted).norm().item()
    floor = comparison.floor * wanted.norm().item()

    def share_of_budget() -> float:
        budget = comparison.buffer_noise[name] + floor
        return error / budget if budget else float("inf")

    return not error or comparison.settle(share_of_budget)


def _excerpt(value: torch.Tensor) -> str:
    return f"{value.dtype} {value.flatten()[:3].tolist()}{'...' if value.numel() > 3 else ''}"
