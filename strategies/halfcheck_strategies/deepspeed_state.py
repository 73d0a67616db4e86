"""Reads whole masters, moments and the scale out of each of DeepSpeed's optimizer wrappers."""

from typing import Any

import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from halfcheck import State

Slots = dict[str, Any]


def grad_scaler(engine: Any) -> torch.amp.GradScaler | None:
    """The scaler of torch_autocast mode."""
    stage0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return stage0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


def read(engine: Any, parameters: dict[str, torch.Tensor], skipped: bool) -> State:
    wrapper = engine.optimizer
    inner = getattr(wrapper, "optimizer", wrapper)
    if engine.zero_optimization():
        found = _sharded(inner, list(parameters.values()))
    elif wrapper is inner:
        found = {weight: (weight, inner.state.get(weight, {})) for weight in parameters.values()}
    else:
        found = _stage0(wrapper, inner)
    return State(
        masters={name: found[weight][0] for name, weight in parameters.items()},
        optimizer={name: found[weight][1] for name, weight in parameters.items()},
        lrs=[group["lr"] for group in inner.param_groups],
        scale=_scale(engine),
        skipped=skipped,
        grad_norm=engine.get_global_grad_norm(),
    )


def _scale(engine: Any) -> float | None:
    if scaler := grad_scaler(engine):
        return scaler.get_scale()
    if not engine.fp16_enabled():
        return None
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale


def _sharded(inner: Any, weights: list[torch.Tensor]) -> dict[torch.Tensor, tuple[torch.Tensor, Slots]]:
    # ZeRO steps all of its flat partitions together, so they share their keys and their count.
    slots: Slots = next((state for state in inner.state.values() if state), {})
    moments = [key for key, value in slots.items() if key != "step" and torch.is_tensor(value)]
    count = {"step": slots.get("step")}
    return {
        weight: (
            safe_get_full_fp32_param(weight),
            count | {key: safe_get_full_optimizer_state(weight, key) for key in moments},
        )
        for weight in weights
    }


def _stage0(wrapper: Any, inner: Any) -> dict[torch.Tensor, tuple[torch.Tensor, Slots]]:
    if hasattr(wrapper, "fp32_groups"):  # FP16_UnfusedOptimizer
        groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        pairs = (pair for weights, masters in groups for pair in zip(weights, masters, strict=True))
        return {weight: (master, inner.state.get(master, {})) for weight, master in pairs}
    found = {}
    for weights, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):  # FP16_Optimizer
        start = 0
        for weight in weights:
            part, start = slice(start, start + weight.numel()), start + weight.numel()
            slots = {
                k: v if k == "step" else v[part].view_as(weight) for k, v in inner.state.get(flat, {}).items()
            }
            found[weight] = (flat[part].view_as(weight), slots)
    return found
