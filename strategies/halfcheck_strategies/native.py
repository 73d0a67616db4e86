"""PyTorch alone, under DDP: the fp32 control, and autocast with a GradScaler."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfcheck import Job, Policy, State
from halfcheck_strategies.scaled import FEATURES, Scaled, ddp_settings


class Fp32(Scaled):
    precisions: tuple[str, ...] = ("fp32",)

    def wrap(self, job: Job) -> nn.Module:
        return DistributedDataParallel(job.model(), **ddp_settings(job))

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.model.no_sync()

    def state(self) -> State:
        return State.of(self.parameters, self.optimizer, **self.reported())

    def parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
        }


class NativeAmp(Fp32):
    precisions = ("fp16", "bf16")

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), features=FEATURES | {"scaler_pickle"})

    def forward(self, batch: Any) -> torch.Tensor:
        with torch.autocast(self.job.device.type, self.job.dtype):
            return self.model(batch)
