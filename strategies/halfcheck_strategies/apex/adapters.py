"""Mixed precision in the style of NVIDIA Apex's O1 and O2, written anew because `apex.amp` no longer exists."""

import pickle
from abc import abstractmethod
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from halfcheck import Job, Policy, ScalerPolicy, Scaling, State
from halfcheck_strategies.apex import patches
from halfcheck_strategies.common import checkpoints, offers, scaled

CEILING = 2.0**24
FEATURES = scaled.FEATURES | {"static_scale", "floor", "scaler_pickle"}


@dataclass
class ApexScaler:
    """Apex's loss scale halves on an overflow, and doubles after an interval of clean steps."""

    settings: Scaling
    scale: float
    clean: int = 0

    def update(self, overflow: bool) -> None:
        if self.settings.mode != "dynamic":
            return
        self.clean = 0 if overflow else self.clean + 1
        if overflow:
            self.scale = max(self.scale / 2, self.settings.floor or 0)
        elif self.clean == self.settings.interval:
            self.scale = min(self.scale * 2, CEILING)
            self.clean = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean": self.clean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self.clean = state["clean"]


class Apex(checkpoints.InOneFile):
    """One step is: backward, all-reduce, unscale into the masters, check, clip, update, copy back."""

    def policy(self, precision: str) -> Policy:
        scaler = ScalerPolicy(ceiling=CEILING) if precision == "fp16" else None
        policy = Policy(scaler=scaler, skips_without_scaler=True, features=FEATURES)
        return offers.practices(self, policy, *scaled.UNDER_DDP, "load_weights")

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    @abstractmethod
    def convert(self, model: nn.Module) -> None:
        """Make the model compute in half precision."""

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(batch)

    def setup(self, job: Job) -> None:
        self.model = job.model()
        self.convert(self.model)
        self.weights = job.parameters(self.model)
        self.masters = {
            name: weight if weight.dtype == torch.float32 else weight.detach().float().requires_grad_()
            for name, weight in self.weights.items()
        }
        self.optimizer = job.optimizer(self.masters)
        self.scheduler = job.scheduler(self.optimizer)
        scaling = job.scenario.scaling if job.precision == "fp16" else Scaling(mode="off")
        self.scaler = ApexScaler(scaling, 1.0 if scaling.mode == "off" else scaling.initial)
        self.skipped = False
        self.norm: float | None = None

    def step(self, batches: list[Any]) -> None:
        self.backward(batches)
        self.all_reduce()
        self.unscale()
        self.skipped = self.overflowed()
        if not self.skipped:
            self.clip()
            self.update()
            self.copy_back()
        self.scaler.update(self.skipped)
        self.zero_grad()
        if self.job.scenario.scaling.pickled:
            self.scaler = pickle.loads(pickle.dumps(self.scaler))

    def evaluate(self, batch: Any) -> None:
        with scaled.evaluating(self.model):
            self.forward(batch)

    def backward(self, batches: list[Any]) -> None:
        for batch in batches:
            (self.forward(batch) * (self.scaler.scale / len(batches))).backward()

    def all_reduce(self) -> None:
        weights = list(self.weights.values())
        used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=self.job.device)
        if self.job.scenario.unused_parameters:  # a layer may have been idle on some ranks only
            dist.all_reduce(used)
        for weight in compress(weights, used.tolist()):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad.div_(self.job.world_size))

    def unscale(self) -> None:
        for name, weight in self.weights.items():
            if weight.grad is not None:
                self.masters[name].grad = weight.grad.float() / self.scaler.scale

    def gradients(self) -> list[torch.Tensor]:
        return [master.grad for master in self.masters.values() if master.grad is not None]

    def overflowed(self) -> bool:
        return not all(gradient.isfinite().all() for gradient in self.gradients())

    def clip(self) -> None:
        scenario = self.job.scenario
        if scenario.clip_norm is not None:
            self.norm = nn.utils.clip_grad_norm_(self.masters.values(), scenario.clip_norm).item()
        if scenario.clip_value is not None:
            nn.utils.clip_grad_value_(self.masters.values(), scenario.clip_value)

    def update(self) -> None:
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    @torch.no_grad()
    def copy_back(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.masters[name])

    def zero_grad(self) -> None:
        self.model.zero_grad()
        self.optimizer.zero_grad()

    def state(self) -> State:
        scale = self.scaler.scale if self.job.precision == "fp16" else None
        return State.of(self.masters, self.optimizer, scale=scale, skipped=self.skipped, grad_norm=self.norm)

    def parts(self) -> dict[str, Any]:
        # Apex saved only the half weights, which loses the masters' low bits.
        masters = nn.ParameterList(nn.Parameter(master.data) for master in self.masters.values())
        return {
            "model": self.model,
            "masters": masters,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
        }


class O1(Apex):
    """O1 keeps fp32 weights, and patches torch's functions to cast their inputs in the whole process."""

    def convert(self, model: nn.Module) -> None:
        patches.install(self.job.dtype)

    def update(self) -> None:
        with patches.suspended():
            super().update()


class O2(Apex):
    """O2 has a half model with fp32 BatchNorm, and fp32 masters in the optimizer."""

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), weights="half", fp32_layers=("BatchNorm",))

    def convert(self, model: nn.Module) -> None:
        for module in model.modules():
            if not (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine):
                module._apply(lambda x: x.to(self.job.dtype) if x.is_floating_point() else x, recurse=False)

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(self.job.to_half(batch))
