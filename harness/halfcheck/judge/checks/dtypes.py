"""The precision and cast checks, on what the layers were really handed and really returned."""

from collections.abc import Iterator
from functools import cache, reduce

import torch

from halfcheck.judge import working
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.precision import DTYPES, name_of
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.values import digest


def state_has_declared_dtypes(facts: Facts) -> Iterator[Finding]:
    case, step = facts.case, facts.after
    wanted = "fp32" if case.policy.masters else case.precision
    for kind, name, value in step.state():
        got = name_of(value.dtype)
        if got != wanted and not _is_exempt(facts, name, got) and (kind == MASTER or got != "fp32"):
            message = f"its {kind} is {got}, not {wanted}"
            if value.dtype == facts.model.dtypes[name] != torch.float32:
                message += ": the model arrives so, and this stack makes no fp32 copy. Cast trainable weights to fp32"
            yield Finding("precision", ("master_dtype",), step.number, message, 0, name)
    wanted = case.precision if case.policy.created_in_half else "fp32"
    for rank, record in enumerate(step.records):
        for name, got in record.observed.created.items():
            if got != wanted:
                yield Finding(
                    "precision",
                    ("created_dtype",),
                    step.number,
                    f"created in {got}, not {wanted}",
                    rank,
                    name,
                )


def layers_have_declared_dtypes(facts: Facts) -> Iterator[Finding]:
    case, step = facts.case, facts.after
    for rank, record in enumerate(step.records):
        outputs = record.observed.outputs
        found = set().union(*outputs.values())
        others = found - {case.precision, "fp32"}  # a bf16 base gives such outputs under fp16, in plain PyTorch too
        if case.precision not in found or (others and others - facts.true.dtypes):
            what = f"the layers computed in {', '.join(sorted(found))}" if found else "no layer of the job's model ran"
            yield Finding("precision", ("compute_dtype",), step.number, f"{what}; expected {case.precision}", rank)
        for name, dtypes in outputs.items():
            if name in facts.model.half_layers and dtypes != {case.precision}:
                message = f"computed in {', '.join(sorted(dtypes))}, not {case.precision}"
                yield Finding("precision", ("compute_dtype",), step.number, message, rank, name)
        for name, versions in record.observed.weights.items():
            allowed = [name_of(dtype) for dtype in working.allowed_dtypes(case, facts.model, name)]
            for got in {dtype for dtype, _ in versions} - {*allowed}:
                yield Finding("precision", ("weight_dtype",), step.number, f"it is {got}, not {allowed[0]}", rank, name)


def weights_are_current(facts: Facts) -> Iterator[Finding]:
    half, step, fresh = facts.case.dtype, facts.after, not facts.applied_before

    @cache
    def wanted(name: str, *casts: torch.dtype) -> int:
        return digest(reduce(torch.Tensor.to, casts, facts.model.weights[name].float()))

    for rank, record in enumerate(step.records):
        for name, versions in record.observed.weights.items():
            for dtype, got in versions:
                known = ("fp32", facts.case.precision, name_of(facts.model.dtypes[name]))
                if dtype not in DTYPES or dtype not in known or got == wanted(name, DTYPES[dtype]):
                    continue  # the precision check speaks for any other dtype
                # Under autocast, weights may travel rounded and be widened again.
                if not _is_exempt(facts, name, dtype) and got == wanted(name, half, DTYPES[dtype]):
                    continue
                message = f"the layer ran on weights that are not the current masters rounded to {dtype}"
                as_if = "dummy_step" if working.is_unmoved(facts.model, name, (dtype, got)) else None
                signature = "stale_at_start" if fresh else "stale_weights"
                yield Finding("cast", (signature,), step.number, message, rank, name, as_if=as_if)


def _is_exempt(facts: Facts, parameter: str, dtype: str) -> bool:
    return dtype == "fp32" and facts.case.policy.keeps_in_fp32(facts.model.owners[parameter])
