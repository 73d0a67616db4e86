"""The factors that all strategies share. The names of their values are part of test ids, and so public."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from halfcheck.spec.factors import FactorValue
from halfcheck.spec.scenario import Event, Group, Optim, Scaling, Scenario
from halfcheck.suite.catalog.settings import (
    ADAM,
    ADAMW,
    DECAY,
    LOOSE,
    MOMENTUM,
    MUON,
    OWN_ADAM,
    SGD,
    TIGHT,
    TIGHT_VALUE,
)
from halfcheck.suite.catalog.workloads import exact

Change = Callable[[Scenario], Scenario | None]

PLAIN = Scenario("with", "plain training", SGD, steps=4)
PADDED = {PLAIN.workload: "padded", "tied": "padded_tied", "lora": "padded_lora"}
KERNELS = {"foreach": ("sgd", "adam", "adamw", "rmsprop", "adafactor"), "fused": ("sgd", "adam", "adamw")}
VECTORS = ("*bias", "*norm.weight", "*lora_B.weight")
SAVE_AFTER = 2  # right after the overflows, between two growths, and at the end of an epoch


def _with(*needs: str, **fields: Any) -> Change:
    return lambda scenario: replace(scenario, needs=(*scenario.needs, *needs), **fields)


def _tokens(scenario: Scenario) -> Scenario | None:
    return replace(scenario, workload=PADDED[scenario.workload]) if scenario.workload in PADDED else None


def _side_loss(scenario: Scenario) -> Scenario | None:
    if scenario.workload == PLAIN.workload:
        scenario = replace(scenario, workload="side_loss")
    elif scenario.workload in exact.WORKLOADS or scenario.workload == "lora":  # inexact, or on a frozen layer
        return None
    return _with("side_loss")(scenario)


def _muon(scenario: Scenario) -> Scenario | None:
    if scenario.workload != PLAIN.workload:  # it takes nothing but matrices
        return None
    return _with("shaped_optimizer", optimizer=MUON, workload="matrices")(scenario)


def _optimizer(scenario: Scenario, **settings: Any) -> Scenario:
    return replace(scenario, optimizer=replace(scenario.optimizer, **settings))


def _kernel(kernel: str) -> Change:
    def change(scenario: Scenario) -> Scenario | None:
        has_it = scenario.optimizer.kernel == "default" and scenario.optimizer.kind in KERNELS[kernel]
        if not has_it:
            return None
        # A fused kernel gets its state uninitialised. What it leaves unwritten then shows on every run.
        return replace(_optimizer(scenario, kernel=kernel), poison_memory=scenario.poison_memory or kernel == "fused")

    return change


def _groups(scenario: Scenario) -> Scenario:
    patterns = ("0.weight",) if scenario.workload == "matrices" else VECTORS
    return _optimizer(scenario, groups=(Group(patterns, (("weight_decay", 0.0), ("lr", scenario.optimizer.lr / 2))),))


def _two_optimizers(scenario: Scenario) -> Scenario | None:
    """Frameworks differ in whether clipping and a scheduler then hold for each optimizer or for both."""
    if scenario.clip_norm or scenario.clip_value or scenario.schedule:
        return None
    return _with("two_optimizers")(_groups(scenario))


def _element(scenario: Scenario) -> Scenario | None:
    """Only the exact workloads can make one element overflow, and of two optimizers only one would skip."""
    if scenario.workload not in exact.WORKLOADS or "two_optimizers" in scenario.needs:
        return None
    return replace(scenario, events=(Event(2, "element", micro=0),))


def _scaler(scaling: Scaling, steps: int = PLAIN.steps) -> Change:
    return lambda scenario: replace(
        scenario, scaling=scaling, steps=max(scenario.steps, steps), requires=(*scenario.requires, "scaler")
    )


def _half_init(scenario: Scenario) -> Scenario | None:
    """A model with a half base chooses its own dtypes, whatever the framework's context."""
    return None if "half_base" in scenario.needs else replace(scenario, half_init=True)


def loading_weights(scenario: Scenario) -> Scenario | None:
    """Frameworks differ in whether a scheduler and the scaler's counts come along with the weights."""
    scaling = scenario.scaling
    counts = scaling.mode == "dynamic" and (scaling.interval <= scenario.steps or scaling.hysteresis > 1)
    return None if scenario.schedule or counts else replace(scenario, save_after=SAVE_AFTER, load="weights")


# The factors are applied in this order. A strategy's own values join them, and its own factors come last.
FACTORS: dict[str, dict[str, Change]] = {
    "model": {
        "mlp": _with(workload="mlp"),
        "mlp.batchnorm": _with(workload="convolution"),
        "mlp.frozen": _with(workload="frozen"),
        "mlp.unused": _with(workload="unused", unused_parameters=True),
        "mlp.reentrant": _with(workload="recomputed_reentrant"),
        "mlp.dropout": _with(workload="dropout"),
        "mlp.slivers": _with(workload="slivers", poison_memory=True),
        "tied": _with(workload="tied"),
        "lora": _with("half_base", workload="lora"),
        "idle": _with(workload="idle_steps", unused_parameters=True),
        "idle.ranks": _with("idle_ranks", workload="idle_ranks", unused_parameters=True),
    },
    "loss": {"tokens": _tokens, "side_loss": _side_loss},
    "optimizer": {
        "momentum": _with(optimizer=MOMENTUM),
        "adam": _with(optimizer=ADAM),
        "adam.amsgrad": _with(optimizer=replace(ADAM, amsgrad=True, betas=(0.9, 0.5))),
        "adamw": _with(optimizer=ADAMW),
        "own_adam": _with(optimizer=OWN_ADAM),
        "rmsprop": _with("any_optimizer", optimizer=Optim(kind="rmsprop", lr=2**-7, momentum=0.5)),
        "adafactor": _with("shaped_optimizer", optimizer=Optim(kind="adafactor", lr=2**-4)),
        "muon": _muon,
    },
    "kernel": {kernel: _kernel(kernel) for kernel in KERNELS},
    "decay": {"weight_decay": lambda scenario: _optimizer(scenario, weight_decay=0.25)},
    "window": {
        "accumulate": _with(accumulation=3),
        "accumulate.short_window": _with(accumulation=3, epoch=5),
    },
    "clipping": {
        "clip_norm": _with(clip_norm=TIGHT),
        "clip_norm.loose": _with(clip_norm=LOOSE),
        "clip_value": _with(clip_value=TIGHT_VALUE),
    },
    "schedule": {"schedule": _with(schedule=DECAY)},
    "groups": {"groups": _groups, "groups.two_optimizers": _two_optimizers},
    "overflow": {
        "inf": _with(events=(Event(2, "inf"),)),
        "inf.first_step": _with(events=(Event(1, "inf"),)),
        "inf.nan": _with(events=(Event(3, "nan", micro=0, rank=0),)),
        "inf.element": _element,
    },
    "scaler": {
        "growth": _scaler(Scaling(interval=3), steps=6),
        "hysteresis": _scaler(Scaling(hysteresis=2)),
        "static_scale": _scaler(Scaling(mode="static", interval=2)),
        "scaler_off": _scaler(Scaling(mode="off")),
        "scaler_pickled": _scaler(Scaling(interval=2, pickled=True)),
    },
    "start": {"half_init": _half_init},
    "evaluation": {"evaluation": _with("evaluation")},
    "buckets": {"small_buckets": _with(bucket=16)},
    "checkpoint": {
        "resume": _with(save_after=SAVE_AFTER),
        "resume.weights": loading_weights,
        "resume.export": _with(save_after=SAVE_AFTER, load="export"),
        "resume.other_ranks": _with(save_after=SAVE_AFTER, load="other_ranks"),
    },
}
VALUES = [FactorValue(factor, name, change) for factor, values in FACTORS.items() for name, change in values.items()]
