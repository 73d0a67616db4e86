"""PyTorch alone, under DDP: the fp32 control, autocast with a GradScaler, and pure bf16."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.scaled import DDP_SETTINGS, FEATURES, UNDER_DDP, Scaled, ddp_settings, ddp_values

COMPRESS = {"compress_hook": {"compress": True}}


class Fp32(Scaled):
    """The control trains in fp32 under DDP, so a fault that it shows has nothing to do with half precision."""

    precisions: tuple[str, ...] = ("fp32",)

    def policy(self, precision: str) -> Policy:
        return offers.practices(
            self, super().policy(precision), *UNDER_DDP, "side_loss", "two_optimizers", "load_weights"
        )

    def scenarios(self) -> Sequence[Scenario]:
        offered = list(offers.settings(DDP_SETTINGS, "ddp"))
        if "fp32" not in self.precisions:
            offered += offers.settings(COMPRESS)
        return offers.scenarios(self, *offered)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *ddp_values())

    def wrap(self, job: Job) -> nn.Module:
        model = DistributedDataParallel(job.model(), **ddp_settings(job))
        if offers.chosen(job.scenario).get("compress"):
            model.register_comm_hook(None, _compress_hook(job))
        return model

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.model.no_sync()

    def forward(self, batch: Any) -> torch.Tensor:
        loss = self.model(batch)
        if "side_loss" in self.job.scenario.needs:
            return loss + self.job.side_loss(batch)
        return loss

    def state(self) -> State:
        return State.of(self.parameters, [self.optimizer, *self.later_optimizers], **self.reported())

    def parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
            **{f"optimizer {number}": each for number, each in enumerate(self.later_optimizers, 2)},
        }


class NativeAmp(Fp32):
    """The forward pass runs under autocast, and fp16 has a GradScaler."""

    precisions: tuple[str, ...] = ("fp16", "bf16")

    def policy(self, precision: str) -> Policy:
        policy = super().policy(precision)
        return replace(policy, features=policy.features | FEATURES | {"scaler_pickle"})

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *ddp_values(), *offers.setting_values(COMPRESS))

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        compresses = offers.chosen(scenario).get("compress") and precision == "bf16"
        return "DDP's bf16_compress_hook needs NCCL" if compresses and not _has_nccl() else None

    def forward(self, batch: Any) -> torch.Tensor:
        with torch.autocast(self.job.device.type, self.job.dtype):
            return super().forward(batch)


class PureBf16(Fp32):
    """The model is cast to bf16, and the optimizer updates those weights. There are no masters."""

    precisions = ("bf16",)
    offers_all = True

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), weights="half", masters=False)

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *offers.settings(DDP_SETTINGS, "ddp"))

    def wrap(self, job: Job) -> nn.Module:
        job.model().to(job.dtype)
        return super().wrap(job)

    def forward(self, batch: Any) -> torch.Tensor:
        return super().forward(self.job.to_half(batch))


def _compress_hook(job: Job) -> Any:
    return default_hooks.fp16_compress_hook if job.precision == "fp16" else default_hooks.bf16_compress_hook


def _has_nccl() -> bool:
    return bool(torch.cuda.device_count() and (torch.version.cuda or torch.version.hip))
