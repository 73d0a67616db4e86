"""The user's own workload: a function of theirs, or a Hugging Face model."""

import glob
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from halfcheck import loading, torch_internals
from halfcheck.errors import BadInput
from halfcheck.spec.scenario import Group, Optim
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.catalog.workloads import hf
from halfcheck.suite.old_transformers import hide_unsupported_kernels

SHAPE = "halfcheck.Workload(model, batches, loss, optimizer=None)"


def construct(reference: str) -> Workload:
    workload = load(reference)
    # No stack trains in fp64. Half weights stay as the workload made them.
    torch_internals.convert_tensors(
        workload.model.cpu().train(), lambda x: x.float() if x.dtype == torch.float64 else x
    )
    return workload


def load(reference: str) -> Workload:
    hide_unsupported_kernels()
    if reference.startswith(hf.PREFIX):
        return hf.causal_lm(reference.removeprefix(hf.PREFIX))
    function = loading.load(reference)
    with loading.blaming(f"calling {reference}"):
        made = function()
    workload = made
    with suppress(TypeError):  # the fields are not those of a Workload, which is reported below
        if isinstance(made, dict):
            workload = Workload(**made)
        elif type(made) is tuple:
            workload = Workload(*made)
    if not isinstance(workload, Workload):
        raise BadInput(f"{reference} returned a {type(made).__name__}; it must return {SHAPE}")
    if not isinstance(workload.model, nn.Module):
        raise BadInput(f"{reference}: the model is a {type(workload.model).__name__}, not a torch.nn.Module")
    return workload


def read_optimizer(optimizer: Any, model: nn.Module) -> Optim:
    kinds = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadInput(f"the workload's optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer")
    if isinstance(optimizer, torch.optim.LBFGS) or not all("lr" in group for group in optimizer.param_groups):
        raise BadInput(
            f"the workload's optimizer is a {type(optimizer).__name__}, and the stacks need one that takes one step "
            "from one gradient at a learning rate. Return another, or none; `halfcheck run` judges a script with it"
        )
    if any(group["lr"] is None for group in optimizer.param_groups):
        raise BadInput(
            f"the workload's {type(optimizer).__name__} has lr=None, and the stacks need a learning rate. "
            "Give it one, which for transformers' Adafactor also takes relative_step=False"
        )
    names = {id(value): name for name, value in model.named_parameters()}
    held = {id(value) for group in optimizer.param_groups for value in group["params"]}
    if held - set(names):
        raise BadInput("the workload's optimizer holds parameters that are not its model's")
    if left := [name for name, value in model.named_parameters() if value.requires_grad and id(value) not in held]:
        raise BadInput(f"the workload's optimizer lacks {left[0]}: add it, or set requires_grad=False on it")

    # One group at 0 is frozen on purpose. All of them at 0 wait for a warm-up that was written by hand.
    stalled = 0.0 if any(map(_peak_rate, optimizer.param_groups)) else float(optimizer.defaults.get("lr") or 0)

    def settings(group: dict[str, Any]) -> dict[str, Any]:
        if type(optimizer) not in kinds:
            return {"kind": "other", "lr": _peak_rate(group) or stalled}
        found = {key: value for key, value in group.items() if key in Optim.__dataclass_fields__}
        found["kind"] = "adamw" if group.get("decoupled_weight_decay") else kinds[type(optimizer)]
        found["kernel"] = _kernel(group)
        return found | {"lr": _peak_rate(group) or stalled}

    if not any(settings(group)["lr"] for group in optimizer.param_groups):
        raise BadInput(
            "the workload's optimizer has a learning rate of 0, so no update could be seen. "
            "Give it the rate that it has after the warm-up"
        )
    groups = tuple(
        Group(tuple(glob.escape(names[id(value)]) for value in group["params"]), tuple(settings(group).items()))
        for group in optimizer.param_groups
    )
    return Optim(**settings(optimizer.param_groups[0]), groups=groups if len(groups) > 1 else ())


def _kernel(group: dict[str, Any]) -> str:
    if group.get("fused"):
        return "fused"
    return "foreach" if group.get("foreach") else "default"


def _peak_rate(group: dict[str, Any]) -> float:
    """Return a group's highest rate. A scheduler keeps the initial one, or its peak, beside the one that it sets."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
