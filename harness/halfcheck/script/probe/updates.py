"""Measures whether an optimizer's update of each tensor is the one that its gradient calls for.

For SGD and Adam, we invert the update rule to recover the gradient that it used. Torch's other optimizers repeat their
step on an fp32 copy of the master, the twin. `update_trials.py` has the optimizers of other classes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from halfcheck import torch_internals
from halfcheck.optimizers import deviations, rule_for
from halfcheck.optimizers.deviations import Deviation
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.record.step import Update
from halfcheck.spec.precision import HALF, is_finite
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import FileTensor, LazyTensor, TensorFile, load, parts
from halfcheck.tensors.values import is_empty, local, wide

BY_SHAPE = ("Adafactor", "Muon")  # their update of a shard is not a part of their update of the whole weight
NOT_REPEATABLE = ("LBFGS", "SparseAdam")


@dataclass
class TensorInputs:
    """What an optimizer had for one tensor as it began its update."""

    master: torch.Tensor
    """The live tensor that the optimizer updates."""
    before: LazyTensor
    """A copy of the master's values from before the update."""
    gradient: LazyTensor
    state: dict[str, Any]
    group: dict[str, Any]
    settings: Optim | None
    """The group's settings in torch's terms, if the optimizer has a known rule."""
    peak_lr: float | None


def copy_of(state: Mapping[str, Any], file: TensorFile) -> dict[str, Any]:
    """Return a copy of an optimizer's state for one tensor."""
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
    given: TensorInputs,
    state: Mapping[str, Any],
    name: str,
    update: Update,
) -> None:
    """Add to `update` how far one tensor is from its fp32 result, now that `step` has left it with this `state`."""
    after = local(given.master)
    if not (after.numel() and after.is_floating_point() and is_finite(after)):
        return
    if not all(map(is_finite, parts(given.gradient))):
        return
    repeatable, half = _is_repeatable(optimizer, given.master), after.dtype in HALF
    if half and repeatable and given.peak_lr and not is_empty(given.before):  # zeros swallow nothing yet
        at_peak = _in_fp32(optimizer, step, given, given.peak_lr)
        update.lost_to_rounding[name] = deviations.lost_to_rounding(load(given.before), at_peak)
    if given.settings:
        update.deviations += _by_rule(name, given, given.settings, after, state)
    elif repeatable and not half:
        before = load(given.before)
        twin = TwinWeight.of(before, _in_fp32(optimizer, step, given, given.group["lr"]))
        update.deviations += deviations.from_twin(name, before, after, twin)
    else:
        kind = type(optimizer).__name__
        update.not_repeatable.add(f"{kind} on half weights" if repeatable else kind)
        return
    update.measured = True


def is_torchs(optimizer: Optimizer) -> bool:
    return _owner(optimizer).__module__.startswith("torch.")


def _is_repeatable(optimizer: Optimizer, master: torch.Tensor) -> bool:
    """Tell whether a copy of the optimizer can repeat the update of this one tensor."""
    owner = _owner(optimizer)
    if torch_internals.is_dtensor(master) and owner.__name__ in BY_SHAPE:
        return False
    return owner.__module__.startswith("torch.optim") and owner.__name__ not in NOT_REPEATABLE


def _by_rule(
    name: str, given: TensorInputs, settings: Optim, after: torch.Tensor, state: Mapping[str, Any]
) -> list[Deviation]:
    """Invert the update rule, which depends on none of torch's kernels."""
    rule = rule_for(settings)
    old = _on_cpu({MASTER: given.before, **{slot: given.state.get(slot) for slot in rule.slots}})
    new = _on_cpu({MASTER: after, **{slot: state.get(slot) for slot in rule.slots}})
    if missing := [slot for slot in rule.slots if slot not in new]:
        return [Deviation(weight=name, kind=missing[0], method="missing")]
    # The flat partition of a sharded optimizer is as large as a whole model, so nothing here holds all of it.
    recovered = rule.recover(settings.lr, max(int(state.get("step", 1)), 1), old, new, file=TensorFile())
    (received,) = _on_cpu({"gradient": given.gradient}).values()
    return deviations.from_rule(name, recovered) + deviations.from_received(name, recovered, received)


def _on_cpu(tensors: Mapping[str, LazyTensor | None]) -> dict[str, LazyTensor]:
    """Return those of the tensors that exist, ready to be read on the CPU."""
    return {key: x if isinstance(x, FileTensor) else local(x).cpu() for key, x in tensors.items() if x is not None}


def _in_fp32(optimizer: Optimizer, step: Callable[..., Any], given: TensorInputs, lr: Any) -> torch.Tensor:
    """Return the weight that an fp32 copy of the optimizer gives."""
    weight = wide(given.before).clone()
    weight.grad = wide(given.gradient).clone()
    state = {key: wide(x).clone() if isinstance(x, LazyTensor) else x for key, x in given.state.items()}
    twin = object.__new__(type(optimizer))
    vars(twin).update(
        {key: x for key, x in vars(optimizer).items() if key not in torch_internals.FUSED_SCALER_ATTRIBUTES}
    )
    twin.param_groups = [given.group | {"params": [weight], "lr": lr}]
    twin.state = defaultdict(dict, {weight: state})
    step(twin)
    return weight


def _owner(optimizer: Optimizer) -> type:
    """Return the class that defines the optimizer's `step`. Torch puts a wrapper of it on each subclass too."""
    steps = [(kind, getattr(vars(kind).get("step"), "__qualname__", None)) for kind in type(optimizer).__mro__]
    own = next(kind for kind, name in steps if name == f"{kind.__qualname__}.step")
    return AdamW if own is Adam and isinstance(optimizer, AdamW) else own
