"""Holds an optimizer's update against the gradient that it was given, on the tensors of one rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from halfcheck import torch_internals
from halfcheck.optimizers import rule_for
from halfcheck.optimizers.rounding import ROUNDINGS
from halfcheck.optimizers.rule import chunks
from halfcheck.record.step import Updates
from halfcheck.spec.precision import HALF, is_finite, roundoff
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import FileTensor, LazyTensor, TensorFile, load, parts
from halfcheck.tensors.values import is_empty, local, norm, wide

FP32_ERROR = ROUNDINGS * roundoff(torch.float32)
BY_SHAPE = ("Adafactor", "Muon")  # their update of a shard is not a part of their update of the whole weight
NOT_REPEATABLE = ("LBFGS", "SparseAdam")


@dataclass
class Receipt:
    """What an optimizer had for one tensor as it began its update."""

    master: torch.Tensor
    weight: LazyTensor
    gradient: LazyTensor
    state: dict[str, Any]
    group: dict[str, Any]
    settings: Optim | None
    peak_lr: float | None


def copy_of(state: Mapping[str, Any], file: TensorFile) -> dict[str, Any]:
    return {key: file.copy(local(value)) if torch.is_tensor(value) else value for key, value in state.items()}


def settings_of(optimizer: Optimizer, group: dict[str, Any]) -> Optim | None:
    """Return the settings of a group, if torch's SGD, Adam or AdamW updates it."""
    owner = _owner(optimizer)
    if owner not in (SGD, Adam, AdamW):
        return None
    kernel: Any = next((key for key in ("fused", "foreach") if group.get(key)), "default")
    shared = {"lr": float(group["lr"]), "weight_decay": float(group["weight_decay"]), "maximize": group["maximize"]}
    if owner is SGD:
        own = {key: group[key] for key in ("momentum", "dampening", "nesterov")}
        return Optim(kind="sgd", kernel=kernel, **shared, **own)
    kind: Any = "adamw" if owner is AdamW or group.get("decoupled_weight_decay") else "adam"
    betas = (float(group["betas"][0]), float(group["betas"][1]))
    return Optim(kind=kind, kernel=kernel, betas=betas, eps=group["eps"], amsgrad=group["amsgrad"], **shared)


def check(
    optimizer: Optimizer,
    step: Callable[..., Any],
    receipt: Receipt,
    state: Mapping[str, Any],
    name: str,
    found: Updates,
) -> None:
    """Add to `found` what shows in this tensor, now that `step` has updated it and left this `state`."""
    after, owner = local(receipt.master), _owner(optimizer)
    if not (
        after.numel() and after.is_floating_point() and all(map(is_finite, chain([after], parts(receipt.gradient))))
    ):
        return
    sharded = torch_internals.is_dtensor(receipt.master) and owner.__name__ in BY_SHAPE
    repeatable = owner.__module__.startswith("torch.optim") and owner.__name__ not in NOT_REPEATABLE and not sharded
    half = after.dtype in HALF
    if half and repeatable and receipt.peak_lr and not is_empty(receipt.weight):  # zeros swallow nothing yet
        before = load(receipt.weight)
        move = _in_fp32(optimizer, step, receipt, receipt.peak_lr) - before
        lost = (before + move).to(after.dtype) == before
        found.due[name] = (move.abs().sum().item(), move[lost].abs().sum().item())
    if receipt.settings:
        wrong = _by_rule(receipt, receipt.settings, after, state)
    elif repeatable and not half:
        expected = _in_fp32(optimizer, step, receipt, receipt.group["lr"])
        error, allowed = norm(after - expected), FP32_ERROR * (norm(expected) + norm(expected - load(receipt.weight)))
        wrong = [("wrong_master", _off(MASTER, error, allowed))] * (error > allowed)
    else:
        found.not_judged.add(f"{type(optimizer).__name__}{' on half weights' * (half and repeatable)}")
        return
    found.judged = True
    found.wrong += [(signature, name, message) for signature, message in wrong]


def _by_rule(receipt: Receipt, settings: Optim, after: torch.Tensor, state: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Read the update backwards, which depends on none of torch's kernels."""
    rule = rule_for(settings)
    old, new = (
        {
            key: _on_cpu(x)
            for key, x in {MASTER: weight, **{k: slots.get(k) for k in rule.slots}}.items()
            if x is not None
        }
        for weight, slots in ((receipt.weight, receipt.state), (after, state))
    )
    if missing := [key for key in rule.slots if key not in new]:
        return [("wrong_moment", f"it had a gradient, yet the optimizer made no {missing[0]} for it")]
    # The flat partition of a sharded optimizer is as large as a whole model, so nothing here holds all of it.
    recovered = rule.recover(settings.lr, max(int(state.get("step", 1)), 1), old, new, file=TensorFile())
    wrong = [("wrong_master" if key == MASTER else "wrong_moment", _off(key, *x)) for key, x in recovered.wrong.items()]
    allowed = FP32_ERROR * norm(receipt.gradient) + (recovered.slack if recovered.slacks is None else 0)
    compared = {"read": recovered.gradient, "given": _on_cpu(receipt.gradient)}
    each = chunks(compared | ({} if recovered.slacks is None else {"slack": recovered.slacks}))
    error = math.hypot(
        *(math.sqrt(np.square((abs(x["read"] - x["given"]) - x.get("slack", 0)).clip(0)).sum()) for x in each)
    )
    if error > allowed:
        message = f"the update is not that of the gradient which the optimizer was given: off by {error:.3g}"
        wrong.append(("wrong_master", f"{message}, where rounding explains {allowed:.3g}"))
    return wrong


def _on_cpu(kept: LazyTensor) -> LazyTensor:
    return kept if isinstance(kept, FileTensor) else local(kept).cpu()


def _in_fp32(optimizer: Optimizer, step: Callable[..., Any], receipt: Receipt, lr: Any) -> torch.Tensor:
    """Return the weight that an fp32 copy of the optimizer gives."""
    weight = wide(receipt.weight).clone()
    weight.grad = wide(receipt.gradient).clone()
    state = {key: wide(x).clone() if isinstance(x, LazyTensor) else x for key, x in receipt.state.items()}
    twin = object.__new__(type(optimizer))
    vars(twin).update(
        {key: x for key, x in vars(optimizer).items() if key not in torch_internals.FUSED_SCALER_ATTRIBUTES}
    )
    twin.param_groups = [receipt.group | {"params": [weight], "lr": lr}]
    twin.state = defaultdict(dict, {weight: state})
    step(twin)
    return weight


def _owner(optimizer: Optimizer) -> type:
    """Return the class whose `step` the optimizer has. Torch wraps that anew in each subclass."""
    steps = [(kind, getattr(vars(kind).get("step"), "__qualname__", None)) for kind in type(optimizer).__mro__]
    own = next(kind for kind, name in steps if name == f"{kind.__qualname__}.step")
    return AdamW if own is Adam and isinstance(optimizer, AdamW) else own


def _off(slot: str, error: float, allowed: float) -> str:
    return f"its {slot} is off by {error:.3g} from the fp32 optimizer's; rounding explains {allowed:.3g}"
