"""Fits a scenario to a config: the file's settings, except those that the scenario cannot do without."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from halfcheck import Optim, Policy, Scaling, Scenario
from halfcheck_strategies.deepspeed.config.cleaning import ZERO
from halfcheck_strategies.deepspeed.config.settings import Settings

Rates = Callable[[Scenario], list[float]]
"""Returns the learning rates that the file's scheduler gives, before the first step and after each one."""

MOST_ACCUMULATION = 64
MOST_EXTRA_STEPS = 32  # for the file's initial scale to come down
ADAM_LR = 2**-7  # Adam moves every weight by about its rate, so SGD's rates would wreck the model
# Without momentum the judge reads SGD's gradient from the weights' change, which rounding hides below this.
LOWEST_SGD_LR = 2**-13
EXACT_WORKLOADS = ("ledger", "one_weight", "idle_steps")
EXACT_SAFE_SCALE = 2.0**16


def is_users(scenario: Scenario) -> bool:
    """Tell whether a scenario trains a user's workload, and not a built-in one."""
    return ":" in scenario.workload


def fit(settings: Settings, offered: Scenario, policy: Policy, ranks: int, rates: Rates) -> Scenario | None:
    """Return the scenario with the file's settings, or None if it cannot run or would show nothing under them."""
    if not offered.applies_to(policy) or _is_pointless(settings, offered):
        return None
    scenario = replace(offered, optimizer=_optimizer(settings, offered))
    if offered.poison_memory:  # filling buckets of 5e8 elements takes gigabytes
        scenario = replace(scenario, bucket=2**16)
    if policy.scaler and not settings.autocast:
        scaling, extra = _scaling(settings.scaling, offered, policy)
        scenario = replace(scenario, scaling=scaling, steps=scenario.steps + extra)
    if offered.free_after is None:  # the fp32 curve of a free run has no clipping and no scheduler
        accumulation = None if offered.subject == "accumulation" else settings.accumulation_on(ranks)
        scenario = replace(
            scenario,
            accumulation=min(accumulation or offered.accumulation, MOST_ACCUMULATION),
            clip_norm=offered.clip_norm or settings.clipping or None,
        )
        if settings.scheduler:
            scenario = _scheduled(scenario, rates)
    optimizer = scenario.optimizer
    lowest = optimizer.lr * scenario.gain * min(scenario.schedule[: scenario.steps], default=1)
    if optimizer.kind == "sgd" and not optimizer.momentum and lowest < LOWEST_SGD_LR:
        scenario = replace(scenario, optimizer=_in_every_group(optimizer, momentum=0.9))
    return scenario


def _is_pointless(settings: Settings, scenario: Scenario) -> bool:
    """Tell whether the file's settings would replace the very thing that the scenario is about."""
    optimizer = scenario.optimizer
    if scenario.clip_norm and settings.flat.get(f"{ZERO}.compute_grad_norm") is False:
        return True
    if not is_users(scenario):
        about_torch = optimizer.kernel in ("foreach", "fused") or optimizer.nesterov or scenario.subject == "optimizer"
        if about_torch and settings.needs_cpu_adam:
            return True
        if settings.optimizer and (about_torch or optimizer.kernel == "own"):
            return True
    about_scaler = "scaler" in scenario.requires and scenario.gain == 1
    return about_scaler and scenario.scaling.mode != settings.scaling.mode


def _optimizer(settings: Settings, scenario: Scenario) -> Optim:
    """Return the optimizer that the file asks for, with the scenario's values for what the file leaves open."""
    offered = scenario.optimizer
    if settings.optimizer:
        own = settings.optimizer
    elif settings.needs_cpu_adam:
        own = {"kernel": "own"}
    else:
        return offered
    kind = own.get("kind", "adamw" if offered.kind == "sgd" else offered.kind)
    lr = min(offered.lr, ADAM_LR) if offered.kind == "sgd" and kind != "sgd" else offered.lr
    # Like the Trainer, hand a user's parameters to the file's optimizer as one group.
    groups = () if settings.optimizer and is_users(scenario) else offered.groups
    arguments: dict[str, Any] = {
        "lr": lr,
        "weight_decay": offered.weight_decay,
        "betas": offered.betas,
        "eps": offered.eps,
    }
    kept_groups = []
    for group in groups:
        shared_settings = tuple((key, value) for key, value in group.settings if key in arguments)
        kept_groups.append(replace(group, settings=shared_settings))
    optimizer = Optim(**(arguments | {"kind": kind} | own), groups=tuple(kept_groups))
    if "masters" in scenario.requires:
        return replace(optimizer, lr=min(optimizer.lr, offered.lr))
    if scenario.gain != 1 and kind != "adamw":  # decay that is added to so small a gradient would drown it
        return replace(optimizer, weight_decay=0.0)
    return optimizer


def _in_every_group(optimizer: Optim, **changes: Any) -> Optim:
    """Return the optimizer with these settings in every group."""
    groups = tuple(
        replace(group, settings=tuple(pair for pair in group.settings if pair[0] not in changes))
        for group in optimizer.groups
    )
    return replace(optimizer, groups=groups, **changes)


def _scaling(file: Scaling, scenario: Scenario, policy: Policy) -> tuple[Scaling, int]:
    """Return the scaling, and how many steps to add, which may be skipped while the file's scale comes down."""
    own = scenario.scaling
    is_about_scaler = "scaler" in scenario.requires
    # Such a scenario expects certain things on certain steps, so it cannot wait for the scale to come down.
    is_timed = is_about_scaler or scenario.events or scenario.save_after or scenario.free_after
    if file.mode == "static":
        if _suits(file.initial, scenario) and not is_timed:
            return file, 0
        return replace(file, initial=own.initial), 0
    scaling = file
    if own.interval != Scaling().interval:
        scaling = replace(scaling, interval=own.interval)
    is_about_backoff = is_about_scaler and (scenario.events or scenario.subject == "backoff")
    if is_about_backoff or "hysteresis" not in policy.features:
        scaling = replace(scaling, hysteresis=own.hysteresis, refill_hysteresis=own.refill_hysteresis)
    if own.floor or (file.floor or 1) > own.initial / 16:  # a scenario halves the scale up to three times
        scaling = replace(scaling, floor=own.floor or 1.0)
    halvings = math.ceil(math.log2(file.initial / own.initial))
    extra = halvings + scaling.hysteresis - 1 if halvings > 0 else 0
    most_extra = MOST_EXTRA_STEPS if _can_run_longer(scenario) else 0
    if is_timed or extra > most_extra:
        return replace(scaling, initial=own.initial), 0
    return scaling, extra


def _suits(static_scale: float, scenario: Scenario) -> bool:
    """Tell whether a scenario can run under the file's static scale."""
    is_exact = scenario.workload in EXACT_WORKLOADS
    if is_exact and not math.log2(static_scale).is_integer():
        return False
    highest = EXACT_SAFE_SCALE if is_exact else scenario.scaling.initial
    return static_scale <= highest or scenario.subject == "plain"


def _can_run_longer(scenario: Scenario) -> bool:
    return not is_users(scenario) or scenario.subject == "plain"  # a step of a real model takes minutes


def _scheduled(scenario: Scenario, rates: Rates) -> Scenario:
    """Give the scenario the file's schedule, and one more step for each at its start whose rate is 0."""
    # DeepSpeed's schedulers give all groups one rate.
    scenario = replace(
        scenario, optimizer=_in_every_group(scenario.optimizer, lr=scenario.optimizer.lr), schedule=(1.0,)
    )
    idle = len(list(takewhile(lambda rate: not rate, rates(scenario))))
    scenario = replace(scenario, steps=scenario.steps + idle)
    return replace(scenario, schedule=tuple(rate / scenario.optimizer.lr for rate in rates(scenario)))
