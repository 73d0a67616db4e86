"""The checks on the dtypes that the layers and the optimizer really used."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.precision import FP8_BACKWARD, FP8_FORWARD, coarsest, name_of
from halfcheck.spec.state_kinds import MASTER


def is_declared(facts: Facts) -> bool:
    return facts.expected.dtypes is not None


def declares_fp8(facts: Facts) -> bool:
    return bool(facts.expected.dtypes and facts.expected.dtypes.fp8_layers)


def masters_have_the_declared_dtype(facts: Facts) -> Iterator[Finding]:
    declared = facts.expected.dtypes
    assert declared
    for (kind, name), got in facts.first.precision.state.items():
        may_be_fp32 = kind != MASTER or name in declared.fp32_weights
        if got == declared.masters or (got == "fp32" and may_be_fp32):
            continue
        message = f"its {kind} is {got}, not {declared.masters}"
        if got == declared.stored[name] and got != "fp32":
            message += ": the model arrives so, and this stack makes no fp32 copy. Cast trainable weights to fp32"
        yield facts.finding("master_dtype", message, name, rank=0)
    for record in facts.records:
        for name, got in record.precision.created.items():
            if got != declared.created:
                message = f"created in {got}, not {declared.created}"
                yield facts.finding("created_dtype", message, name, rank=record.rank)


def layers_have_the_declared_dtypes(facts: Facts) -> Iterator[Finding]:
    declared, wanted = facts.expected.dtypes, name_of(facts.expected.dtype)
    assert declared
    for record in facts.records:
        found = record.precision.computed_in
        others = found - {wanted, "fp32"}  # a bf16 base gives such outputs under fp16, in plain PyTorch too
        if wanted not in found or (others and others - facts.fp32.result.dtypes):
            what = f"the layers computed in {', '.join(sorted(found))}" if found else "no layer of the job's model ran"
            yield facts.finding("compute_dtype", f"{what}; expected {wanted}", rank=record.rank)
        for name, dtypes in record.precision.layers.items():
            if name in declared.half_layers and dtypes != {wanted}:
                message = f"computed in {', '.join(sorted(dtypes))}, not {wanted}"
                yield facts.finding("compute_dtype", message, name, rank=record.rank)
        for name, dtypes in record.precision.working.items():
            allowed = declared.working[name]
            for got in sorted(dtypes.difference(allowed)):
                yield facts.finding("weight_dtype", f"it is {got}, not {allowed[0]}", name, rank=record.rank)


def the_declared_layers_cast_to_fp8(facts: Facts) -> Iterator[Finding]:
    """A layer that stays in half precision is well within fp8's budget, so only this check can tell."""
    assert facts.expected.dtypes
    declared = facts.expected.dtypes.fp8_layers
    for record in facts.records:
        passes = record.precision.fp8.dtypes if record.precision.fp8 else {}
        if not any(layer in declared for layer, _ in passes):
            yield facts.finding("compute_dtype", "none of the layers that are declared for fp8 ran", rank=record.rank)
        for (layer, in_backward), dtypes in passes.items():
            wanted = name_of(FP8_BACKWARD if in_backward else FP8_FORWARD)
            what = (
                f"its {'backward' if in_backward else 'forward'} pass casts to {', '.join(sorted(dtypes)) or 'no fp8'}"
            )
            # AMD's variants of the two formats have longer names.
            if layer in declared and not any(name.startswith(wanted) for name in dtypes):
                yield facts.finding("compute_dtype", f"{what}; expected {wanted}", layer, rank=record.rank)
            elif layer not in declared and dtypes:
                yield facts.finding("compute_dtype", f"{what}, which is not declared", layer, rank=record.rank)


def half_precision_is_used(facts: Facts) -> Iterator[Finding]:
    """A script may keep one of its models in fp32, so half precision has to show in any step of any optimizer."""
    if facts.records is not facts.history[-1].records:
        return  # the optimizer that stepped last speaks for all
    used = {name for past in facts.history for name in past.first.precision.computed_in}
    for asked, who in facts.loop.setup.asked.items():
        if used and asked not in used:
            message = f"{who} is asked for {asked}, but the layers compute in {coarsest(used)} on {facts.loop.device}"
            yield facts.finding("compute_dtype", message, step=None)
