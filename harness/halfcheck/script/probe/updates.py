"""Measures whether an optimizer's update of each tensor is the one that its gradient calls for.

For SGD and Adam, we invert the update rule to recover the gradient that it used. Torch's other optimizers repeat their
step on an fp32 copy of the master, the twin. `update_trials.py` has the optimizers of other classes.
Of a large tensor, only a sample of the elements is compared.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from halfcheck import torch_internals
from halfcheck.optimizers import deviations, half_state, rule_for
from halfcheck.optimizers.deviations import Deviation
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.record.step import Update
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.rounding_watch import is_profiling
from halfcheck.script.probe.samples import Sample
from halfcheck.spec.precision import HALF, is_finite, name_of
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.values import is_empty, local, local_gradient, wide
from halfcheck.torch_internals import local_tensor

BY_SHAPE = ("Adafactor", "Muon")  # their update of a shard is not a part of their update of the whole weight
NOT_REPEATABLE = ("LBFGS", "SparseAdam")


@dataclass
class TensorInputs:
    """What an optimizer had for one tensor as it began its update."""

    master: torch.Tensor
    """The live tensor that the optimizer updates."""
    sample: Sample
    multiplier: float
    """The factor by which the optimizer multiplies the gradient that it is given."""
    before: torch.Tensor
    """The sample of the master from before the update. `gradient` and `state` are samples too."""
    gradient: torch.Tensor
    state: dict[str, Any]
    group: dict[str, Any]
    settings: Optim | None
    """The group's settings in torch's terms, if the optimizer has a known rule."""
    peak_lr: float | None
    is_finite: bool
    """All of the gradient is finite."""
    twin: torch.Tensor | None = None
    """The sample of the twin's result, for one of torch's optimizers that has no rule."""
    lost_to_rounding: LostUpdate | None = None

    @classmethod
    def of(
        cls,
        master: torch.Tensor,
        sample: Sample,
        multiplier: float,
        state: Mapping[str, Any],
        group: dict[str, Any],
        settings: Optim | None,
        peak_lr: float | None,
    ) -> "TensorInputs":
        assert master.grad is not None
        whole = local_gradient(master)
        before, gradient = sample.of(local(master)), wide(sample.of(whole)) * multiplier
        state = _sampled(state, master, sample)
        return cls(master, sample, multiplier, before, gradient, state, group, settings, peak_lr, is_finite(whole))

    def whole_gradient(self) -> torch.Tensor:
        """Return all of the gradient. Call this before the update, which may overwrite it."""
        assert self.master.grad is not None
        gradient = wide(local_gradient(self.master))
        return gradient if self.multiplier == 1 else gradient * self.multiplier


def _sampled(state: Mapping[str, Any], master: torch.Tensor, sample: Sample) -> dict[str, Any]:
    """Return the sample of each entry that has a value for every element, and the counts and numbers beside those."""
    sampled = {}
    for key, value in state.items():
        if not torch.is_tensor(value):
            sampled[key] = value
        elif not value.dim():
            sampled[key] = local(value).clone()
        elif is_plain(local_tensor(value)) and local_tensor(value).numel() == local(master).numel():
            sampled[key] = sample.of(local(value))
    return sampled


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


def step_twin(optimizer: Optimizer, step: Callable[..., Any], given: TensorInputs, state: Mapping[str, Any]) -> None:
    """Add to `given` what an fp32 twin of one of torch's optimizers makes of it. Call this before the update."""
    master = local(given.master)
    if not (given.is_finite and master.numel() and master.is_floating_point()):
        return
    if not _is_repeatable(optimizer, given.master):
        return
    is_elementwise = _owner(optimizer).__name__ not in BY_SHAPE
    before = given.before if is_elementwise else master

    def result_at(lr: Any) -> torch.Tensor:
        gradient, moments = (given.gradient, given.state) if is_elementwise else (given.whole_gradient(), state)
        return _in_fp32(optimizer, step, before, gradient, moments, given.group | {"lr": lr})

    if master.dtype not in HALF and not given.settings:
        result = result_at(given.group["lr"])
        given.twin = result if is_elementwise else given.sample.of(result)
    elif master.dtype in HALF and given.peak_lr and not is_empty(before):  # zeros swallow nothing yet
        share = given.sample.share if is_elementwise else 1.0
        due, lost, at_lower_rates = half_state.of_weight(before, result_at(given.peak_lr))
        given.lost_to_rounding = LostUpdate(due / share, lost / share, at_lower_rates)


def check(optimizer: Optimizer, given: TensorInputs, state: Mapping[str, Any], name: str, update: Update) -> None:
    """Add to `update` how far one tensor is from its fp32 result, now that the step has left it with this `state`."""
    after = given.sample.of(local(given.master))
    if not (given.is_finite and after.numel() and after.is_floating_point() and is_finite(after)):
        return
    if given.lost_to_rounding:
        update.lost_to_rounding[name] = given.lost_to_rounding
    if given.settings:
        _add_half_moments(name, given, given.settings, state, update)
        update.deviations += _by_rule(name, given, given.settings, after, _sampled(state, given.master, given.sample))
    elif given.twin is not None:
        update.deviations += deviations.from_twin(name, given.before, after, TwinWeight.of(given.before, given.twin))
    else:
        kind = type(optimizer).__name__
        update.not_repeatable.add(f"{kind} on half weights" if _is_repeatable(optimizer, given.master) else kind)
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
    recovered = rule.recover(settings.lr, max(int(state.get("step", 1)), 1), old, new)
    return deviations.from_rule(name, recovered) + deviations.from_received(name, recovered, given.gradient.cpu())


def _add_half_moments(
    name: str, given: TensorInputs, settings: Optim, state: Mapping[str, Any], update: Update
) -> None:
    dtypes = (state[slot].dtype for slot in rule_for(settings).slots if torch.is_tensor(state.get(slot)))
    if is_profiling() and (dtype := next((each for each in dtypes if each in HALF), None)):
        for key, share in half_state.of_moments(settings, given.gradient, dtype):
            update.half_moments[key, name] = name_of(dtype), share


def _on_cpu(tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """Return those of the tensors that exist, on the CPU."""
    return {key: x.cpu() for key, x in tensors.items() if x is not None}


def _in_fp32(
    optimizer: Optimizer,
    step: Callable[..., Any],
    before: torch.Tensor,
    gradient: torch.Tensor,
    state: Mapping[str, Any],
    group: dict[str, Any],
) -> torch.Tensor:
    """Return the weight that an fp32 copy of the optimizer gives."""
    weight = wide(before).clone()
    weight.grad = gradient.clone()
    state = {key: wide(local(x)).clone() if torch.is_tensor(x) else x for key, x in state.items()}
    twin = object.__new__(type(optimizer))
    vars(twin).update(
        {key: x for key, x in vars(optimizer).items() if key not in torch_internals.FUSED_SCALER_ATTRIBUTES}
    )
    twin.param_groups = [group | {"params": [weight]}]
    twin.state = defaultdict(dict, {weight: state})
    step(twin)
    return weight


def _owner(optimizer: Optimizer) -> type:
    """Return the class that defines the optimizer's `step`. Torch puts a wrapper of it on each subclass too."""
    steps = [(kind, getattr(vars(kind).get("step"), "__qualname__", None)) for kind in type(optimizer).__mro__]
    own = next(kind for kind, name in steps if name == f"{kind.__qualname__}.step")
    return AdamW if own is Adam and isinstance(optimizer, AdamW) else own
