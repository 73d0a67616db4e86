"""Part of the update check: rank 0's buffers change as they do in fp32."""

from collections.abc import Iterator

import torch

from halfcheck.judge.evidence import Evidence
from halfcheck.judge.reference import Pass, Reference
from halfcheck.judge.verdict import Finding
from halfcheck.trace import BUFFER, Step


def start(reference: Reference, step: Step) -> Iterator[Finding]:
    for name, got in step.tensors[BUFFER].items():
        if (wanted := reference.buffers.get(name)) is not None and not _is_kept(reference, got, wanted):
            yield _finding(step, name, got, wanted)


def check(reference: Reference, true: Pass, after: Step, evidence: Evidence) -> Iterator[Finding]:
    for name, got in after.tensors[BUFFER].items():
        if (wanted := true.buffers.get(name)) is None or _is_kept(reference, got, wanted):
            continue
        computed = got.is_floating_point() and wanted.is_floating_point() and got.shape == wanted.shape
        constant = name in reference.buffers and torch.equal(wanted, reference.buffers[name])
        if constant or not (computed and _within_noise(name, got.float(), wanted, evidence)):
            yield _finding(after, name, got, wanted)


def _is_kept(reference: Reference, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not wanted.is_floating_point():
        return got.dtype == wanted.dtype and torch.equal(got, wanted)
    # Casting a float buffer to half is what `.half()` is documented to do.
    return any(torch.equal(got.float(), wanted.to(to).float()) for to in (torch.float32, reference.case.dtype))


def _finding(step: Step, name: str, got: torch.Tensor, wanted: torch.Tensor) -> Finding:
    message = f"the buffer is {_sketch(got)}; fp32 gives {_sketch(wanted)}"
    return Finding("update", ("buffer",), step.number, message, 0, name)


def _within_noise(name: str, got: torch.Tensor, wanted: torch.Tensor, evidence: Evidence) -> bool:
    error, floor = (got - wanted).norm().item(), evidence.floor * wanted.norm().item()
    return evidence.settle(lambda: error and error / (evidence.buffer_noise[name] + floor or float("nan")))


def _sketch(value: torch.Tensor) -> str:
    return f"{value.dtype} {value.flatten()[:3].tolist()}{'...' if value.numel() > 3 else ''}"
