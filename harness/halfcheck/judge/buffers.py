"""Part of the update check: rank 0's buffers change as they do in fp32."""

from collections.abc import Iterator

import torch

from halfcheck.judge.evidence import Evidence
from halfcheck.judge.reference import Pass, Reference
from halfcheck.judge.verdict import Finding
from halfcheck.trace import BUFFER, Step


def check(reference: Reference, true: Pass, after: Step, evidence: Evidence) -> Iterator[Finding]:
    for name, got in after.tensors[BUFFER].items():
        if (wanted := true.buffers.get(name)) is None:
            continue
        if got.shape != wanted.shape or got.is_floating_point() != wanted.is_floating_point():
            good = False
        elif not wanted.is_floating_point():
            good = got.dtype == wanted.dtype and torch.equal(got, wanted)
        elif torch.equal(wanted, reference.buffers.get(name, wanted + 1)):
            # A constant. Casting it to half is what `.half()` is documented to do.
            good = any(
                torch.equal(got.float(), wanted.to(to).float()) for to in (got.dtype, reference.case.dtype)
            )
        else:
            good = _within_noise(name, got.float(), wanted, evidence)
        if not good:
            message = f"the buffer is {_sketch(got)}; fp32 gives {_sketch(wanted)}"
            yield Finding("update", ("buffer",), after.number, message, 0, name)


def _within_noise(name: str, got: torch.Tensor, wanted: torch.Tensor, evidence: Evidence) -> bool:
    error, floor = (got - wanted).norm().item(), evidence.floor * wanted.norm().item()
    return evidence.settle(lambda: error and error / (evidence.buffer_noise[name] + floor or float("nan")))


def _sketch(value: torch.Tensor) -> str:
    return f"{value.dtype} {value.flatten()[:3].tolist()}{'...' if value.numel() > 3 else ''}"
