"""The training step of PyTorch's AMP recipe, shared by the strategies that use a GradScaler themselves."""

import importlib
import pickle
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from halfcheck import FactorValue, Job, Policy, ScalerPolicy, Scenario
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.checkpoints import InOneFile

FEATURES = frozenset({"clip_norm", "clip_value", "scheduler", "resume", "scaler_off"})
UNDER_DDP = ("epochs", "idle_ranks", "shaped_optimizer", "other_ranks")
DDP_SETTINGS = {
    "bucket_view": {"gradient_as_bucket_view": True},
    "find_unused": {"find_unused_parameters": True},
}
# DDP's documentation rules these out where it looks for unused parameters: its search cannot see their weights.
HIDDEN_FROM_DDP = ("recomputed_reentrant", "side_loss")
LATE_IMPORTS = ("numpy.ctypeslib", "torch._dynamo", "torch._inductor.config", "torch.profiler._cupti_monitor")


def scaler_policy(precision: str) -> ScalerPolicy | None:
    return ScalerPolicy() if precision == "fp16" else None


def scaler_settings(job: Job) -> dict[str, Any]:
    """Return the scenario's keyword arguments for a GradScaler."""
    scaling = job.scenario.scaling
    enabled = job.precision == "fp16" and scaling.mode != "off"
    return {"init_scale": scaling.initial, "growth_interval": scaling.interval, "enabled": enabled}


def grad_scaler(job: Job) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(job.device.type, **scaler_settings(job))


def ddp_values() -> list[FactorValue]:
    """Return DDP's settings as values of factors."""
    bucket_view, find_unused = offers.setting_values(DDP_SETTINGS, "ddp")
    return [bucket_view, offers.unless(find_unused, hides_weights_from_ddp)]


def hides_weights_from_ddp(scenario: Scenario) -> bool:
    return scenario.workload in HIDDEN_FROM_DDP or bool(scenario.option("reentrant"))


def ddp_settings(job: Job) -> dict[str, Any]:
    """Return the scenario's keyword arguments for DistributedDataParallel."""
    settings: dict[str, Any] = {"find_unused_parameters": job.scenario.unused_parameters}
    if job.scenario.bucket:
        settings["bucket_cap_mb"] = job.scenario.bucket * 4 / 2**20  # the scenario counts fp32 elements
    return settings | offers.chosen(job.scenario, "ddp")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


def warm_up_torch(*more: str) -> None:
    """Import what optimizers and DDP would on first use, and `more`, as far as this release has them."""
    for module in (*LATE_IMPORTS, *more):
        with suppress(ImportError):
            importlib.import_module(module)


class Scaled(InOneFile):
    """A base for strategies that scale, unscale, clip and step as PyTorch's AMP recipe does."""

    model: Any
    scaler: torch.amp.GradScaler
    later_optimizers: Sequence[torch.optim.Optimizer] = ()

    def policy(self, precision: str) -> Policy:
        return Policy(scaler=scaler_policy(precision), scheduler_on_skip="advances", features=FEATURES)

    def warm_up(self, device: str) -> None:
        warm_up_torch()

    @abstractmethod
    def wrap(self, job: Job) -> nn.Module:
        """Return the model, made ready for several ranks."""

    def make_scaler(self, job: Job) -> torch.amp.GradScaler:
        return grad_scaler(job)

    def setup(self, job: Job) -> None:
        self.model = self.wrap(job)
        self.parameters = job.parameters(self.model)
        self.optimizer, *self.later_optimizers = job.optimizers(self.parameters)
        self.scheduler = job.scheduler(self.optimizer)
        self.scaler = self.make_scaler(job)
        self.norm: float | None = None

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(batch)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context for one micro-batch, in which a wrapper may put off its all-reduce until the last."""
        return nullcontext()

    def clip_norm(self, limit: float) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(self.parameters.values(), limit)

    def backward(self, batches: list[Any]) -> None:
        for index, batch in enumerate(batches, 1):
            with self.accumulating(last=index == len(batches)):
                self.scaler.scale(self.forward(batch) / len(batches)).backward()

    def evaluate(self, batch: Any) -> None:
        with evaluating(self.model):
            self.forward(batch)

    def clip(self) -> None:
        scenario = self.job.scenario
        if scenario.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            self.norm = float(self.clip_norm(scenario.clip_norm))
        if scenario.clip_value is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_value_(self.parameters.values(), scenario.clip_value)

    def step(self, batches: list[Any]) -> None:
        self.backward(batches)
        self.clip()
        for optimizer in (self.optimizer, *self.later_optimizers):
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        if self.scheduler:
            self.scheduler.step()
        if self.job.scenario.scaling.pickled:
            self.scaler = pickle.loads(pickle.dumps(self.scaler))

    def reported(self) -> dict[str, Any]:
        """Return what the stack reports about the last step, as keyword arguments for `State`."""
        return {
            "scale": self.scaler.get_scale() if self.job.precision == "fp16" else None,
            "grad_norm": self.norm,
        }
