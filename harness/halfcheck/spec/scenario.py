"""A scenario: one short training run, described as data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch

from halfcheck.spec.policy import Policy

TORCH_CLASSES = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
    "adafactor": "Adafactor",
    "muon": "Muon",
}
OWN_SETTINGS = {
    "sgd": ("maximize", "momentum", "dampening", "nesterov"),
    "adam": ("maximize", "betas", "eps", "amsgrad"),
    "adamw": ("maximize", "betas", "eps", "amsgrad"),
    "rmsprop": ("maximize", "momentum", "eps"),
    "muon": ("momentum", "nesterov"),
}


@dataclass(frozen=True)
class Group:
    """A parameter group: the names that match `patterns`, and the settings that differ for them."""

    patterns: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class Optim:
    """An optimizer, with the settings and meanings of `torch.optim`."""

    kind: Literal["sgd", "adam", "adamw", "rmsprop", "adafactor", "muon", "other"]
    """"other" is whichever optimizer the workload brings. Only its learning rates stand here."""
    lr: float
    weight_decay: float = 0.0
    maximize: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    kernel: Literal["default", "foreach", "fused", "own"] = "default"
    """"own" is the framework's Adam or Muon in place of torch's."""
    groups: tuple[Group, ...] = ()

    @property
    def is_own_muon(self) -> bool:
        """Whether this is a framework's own Muon, which may replace the gradient before any optimizer sees it."""
        return (self.kind, self.kernel) == ("muon", "own")

    def split(self, names: Iterable[str]) -> list[tuple["Optim", list[str]]]:
        """Return the non-empty parameter groups in order, each with its full settings."""
        rest = list(names)
        found = []
        for group in self.groups:
            taken = [name for name in rest if any(fnmatchcase(name, pattern) for pattern in group.patterns)]
            rest = [name for name in rest if name not in taken]
            found.append((replace(self, groups=(), **dict(group.settings)), taken))
        found.append((replace(self, groups=()), rest))
        return [(settings, members) for settings, members in found if members]

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the `torch.optim` class."""
        kernel = {self.kernel: True} if self.kernel in ("foreach", "fused") else {}
        return {key: getattr(self, key) for key in ("lr", "weight_decay", *OWN_SETTINGS.get(self.kind, ()))} | kernel

    def param_groups(self, parameters: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
        return [
            {"params": [parameters[name] for name in names], **settings.arguments()}
            for settings, names in self.split(parameters)
        ]

    def build(self, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        return getattr(torch.optim, TORCH_CLASSES[self.kind])(self.param_groups(parameters), **self.arguments())


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Settings for the loss scaler. It doubles on growth and halves on back-off."""

    mode: Literal["dynamic", "static", "off"] = "dynamic"
    initial: float = 2.0**10
    interval: int = 1000
    hysteresis: int = 1
    refill_hysteresis: bool = False
    """Every clean step restores the hysteresis, not only a growth."""
    floor: float | None = None
    pickled: bool = False
    """The scaler goes through pickle between steps."""


@dataclass(frozen=True)
class Event:
    """Something in the data of one step, counted from 1. Negative positions count from the end.

    "inf" and "nan" multiply the loss of one micro-batch on one rank. "element" makes a single
    gradient element overflow there. "huge", "tiny" and "zero" scale every input of the step. "vast"
    multiplies every loss of the step, so that the gradient is finite in fp32 and the sum of its squares is not.
    """

    step: int
    kind: Literal["inf", "nan", "element", "huge", "tiny", "zero", "vast"]
    micro: int = -1
    rank: int = -1
    column: int = 0


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    optimizer: Optim
    workload: str = "ledger"
    steps: int = 4
    accumulation: int = 1
    scaling: Scaling = Scaling()
    clip_norm: float | None = None
    clip_value: float | None = None
    schedule: tuple[float, ...] = ()
    """Factors on the learning rate, by the scheduler's position. The last one holds from there on."""
    events: tuple[Event, ...] = ()
    gain: float = 1.0
    """A factor on every loss."""
    save_after: int | None = None
    """Save after this step; new processes then load the checkpoint and repeat the rest."""
    free_after: int | None = None
    """After this step only the loss is recorded, and its curve is judged as a whole."""
    half_init: bool = False
    unused_parameters: bool = False
    """Some trainable parameters get no gradient, which DDP has to be told."""
    bucket: int | None = None
    """Elements in a communication bucket, where the framework has such a setting."""
    poison_memory: bool = False
    """Uninitialised memory holds NaN, so that reading it shows on every run."""
    requires: tuple[Literal["scaler", "masters", "no_scaler", "no_masters", "stochastic", "fp8"], ...] = ()
    """The policy must promise these, beyond the features that the settings imply."""
    wide: bool = False
    """The scenario is part of the wide grid, which runs only on request."""
    subject: Literal["plain", "optimizer", "accumulation", "backoff"] | None = None
    """What the scenario is there to try. A strategy with settings of its own must leave that as it is."""
    needs: tuple[str, ...] = ()
    """The strategy must have these features, beyond those that the settings imply."""
    epoch: int | None = None
    """The micro-batches that each rank has in an epoch. No window of accumulation spans two epochs."""
    load: Literal["all", "weights", "export", "other_ranks"] = "all"
    """What the new processes do with the checkpoint. The last two load all of it too."""
    model_loss: bool = False
    """The model is one of transformers', and `model(**batch).loss` is the workload's loss."""
    options: tuple[tuple[str, Any], ...] = ()
    """Names and values that only the strategy which offers this scenario reads."""
    factors: tuple[str, ...] | None = None
    """The values that the scenario was combined from. None: it was written as a whole."""

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)

    def with_options(self, **options: Any) -> "Scenario":
        """Return the scenario with these options added to those that it has."""
        return replace(self, options=tuple((dict(self.options) | options).items()))

    def window(self, step: int) -> int:
        """Return the number of micro-batches that each rank has in this step, counted from 1."""
        if self.epoch is None:
            return self.accumulation
        return min(self.accumulation, self.epoch - (step - 1) % self.steps_per_epoch * self.accumulation)

    @property
    def steps_per_epoch(self) -> int:
        return self.steps if self.epoch is None else -(-self.epoch // self.accumulation)

    def lr_factor(self, position: int) -> float:
        return self.schedule[min(position, len(self.schedule) - 1)] if self.schedule else 1.0

    def features_lacking_in(self, policy: Policy) -> list[str]:
        scaling = self.scaling
        scaler_features = {
            "static_scale": scaling.mode == "static",
            "scaler_off": scaling.mode == "off",
            "scaler_pickle": scaling.pickled,
            "hysteresis": scaling.hysteresis > 1,
            "floor": scaling.floor is not None,
        }
        needed = {
            "clip_norm": self.clip_norm is not None,
            "clip_value": self.clip_value is not None,
            "scheduler": bool(self.schedule),
            "resume": self.save_after is not None,
            "half_init": self.half_init,
            "own_adam": self.optimizer.kernel == "own" and self.optimizer.kind != "muon",
            "epochs": self.epoch is not None,
            "load_weights": self.load == "weights",
            "export": self.load == "export",
            "other_ranks": self.load == "other_ranks",
            **dict.fromkeys(self.needs, True),
            **(scaler_features if policy.scaler else {}),
        }
        return [feature for feature, wanted in needed.items() if wanted and feature not in policy.features]

    def applies_to(self, policy: Policy) -> bool:
        if self.features_lacking_in(policy):
            return False
        if not hasattr(torch.optim, TORCH_CLASSES.get(self.optimizer.kind, "Optimizer")):
            return False
        promises = {
            "scaler": policy.scaler,
            "no_scaler": not policy.scaler,
            "masters": policy.masters,
            "no_masters": not policy.masters,
            "stochastic": not policy.masters and policy.rounding == "stochastic",
            "fp8": policy.fp8_multiple,
        }
        if not all(promises[promise] for promise in self.requires):
            return False
        overflows = any(event.kind in ("inf", "nan", "element") for event in self.events)
        return not overflows or self.is_guarded_by(policy)

    def is_guarded_by(self, policy: Policy) -> bool:
        """Tell whether a strategy with this policy has to skip a step that is not finite."""
        return policy.skips_without_scaler or (policy.scaler is not None and self.scaling.mode != "off")
