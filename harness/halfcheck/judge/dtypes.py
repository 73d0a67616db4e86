"""The precision and cast checks, on what the layers were really handed and really returned."""

from collections.abc import Iterator
from functools import cache, reduce

import torch
from torch import nn

from halfcheck import workloads
from halfcheck.judge.reference import Reference
from halfcheck.judge.verdict import Finding
from halfcheck.observer import digest
from halfcheck.precision import DTYPES, name_of
from halfcheck.trace import MASTER, MOMENTS, Step

MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)  # every kind of mixed precision runs these in half


def stored(reference: Reference, step: Step) -> Iterator[Finding]:
    case = reference.case
    wanted = "fp32" if case.policy.masters else case.precision
    for kind in (MASTER, *MOMENTS):
        for name, value in step.tensors[kind].items():
            if (got := name_of(value.dtype)) != wanted and not _is_exempt(reference, name, got):
                yield Finding(
                    "precision", ("master_dtype",), step.number, f"its {kind} is {got}, not {wanted}", 0, name
                )
    wanted = case.precision if case.policy.created_in_half else "fp32"
    for rank, record in enumerate(step.records):
        for name, got in record.seen.created.items():
            if got != wanted:
                yield Finding(
                    "precision",
                    ("created_dtype",),
                    step.number,
                    f"created in {got}, not {wanted}",
                    rank,
                    name,
                )


def computed(reference: Reference, step: Step) -> Iterator[Finding]:
    case = reference.case
    modules = dict(reference.task.model.named_modules())
    strict = workloads.is_built_in(case.scenario)  # a user's model may keep some layers in fp32 on purpose
    for rank, record in enumerate(step.records):
        outputs = record.seen.outputs
        found = set().union(*outputs.values())
        if case.precision not in found or found - {case.precision, "fp32"}:
            what = f"the layers computed in {', '.join(sorted(found))}" if found else "no layer of the job's model ran"
            yield Finding("precision", ("compute_dtype",), step.number, f"{what}; expected {case.precision}", rank)
        for name, dtypes in outputs.items():
            if strict and isinstance(modules.get(name), MATRIX_LAYERS) and dtypes != {case.precision}:
                message = f"computed in {', '.join(sorted(dtypes))}, not {case.precision}"
                yield Finding("precision", ("compute_dtype",), step.number, message, rank, name)
        for name, versions in record.seen.weights.items():
            half = case.policy.weights == "half" and not _is_exempt(reference, name, "fp32")
            wanted = case.precision if half else "fp32"
            for got in {dtype for dtype, _ in versions} - {wanted}:
                yield Finding("precision", ("weight_dtype",), step.number, f"it is {got}, not {wanted}", rank, name)


def cast(reference: Reference, step: Step, fresh: bool) -> Iterator[Finding]:
    """The reference holds the masters from before `step`. `fresh`: no step has been applied yet."""
    half = reference.case.dtype

    @cache
    def wanted(name: str, *casts: torch.dtype) -> int:
        return digest(reduce(torch.Tensor.to, casts, reference.weights[name]))

    for rank, record in enumerate(step.records):
        for name, versions in record.seen.weights.items():
            for dtype, got in versions:
                if dtype not in ("fp32", reference.case.precision) or got == wanted(name, DTYPES[dtype]):
                    continue  # the precision check speaks for any other dtype
                # Under autocast, weights may travel rounded and be widened again.
                if not _is_exempt(reference, name, dtype) and got == wanted(name, half, DTYPES[dtype]):
                    continue
                message = f"the layer ran on weights that are not the current masters rounded to {dtype}"
                yield Finding(
                    "cast",
                    ("stale_at_start" if fresh else "stale_weights",),
                    step.number,
                    message,
                    rank,
                    name,
                )


def _is_exempt(reference: Reference, parameter: str, dtype: str) -> bool:
    owner = type(reference.task.model.get_submodule(parameter.rpartition(".")[0])).__name__
    return dtype == "fp32" and any(part in owner for part in reference.case.policy.fp32_layers)
