"""Lightning's Trainer over FSDP."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.strategies import fsdp as lightning_fsdp
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.fabric import startup as fabric_startup
from halfcheck_strategies.fsdp import adapters as fsdp_adapters
from halfcheck_strategies.fsdp import units as fsdp_units
from halfcheck_strategies.fsdp.state import fsdp1_state
from halfcheck_strategies.lightning import adapters

# Before 2.6, Lightning left the parameters in fp32, and half precision came from autocast alone.
CASTS_PARAMETERS = Version(importlib.metadata.version("lightning")).release >= (2, 6)


class CpuAsCuda(CPUAccelerator, CUDAAccelerator):  # type: ignore[misc]
    """Passes the Trainer's test for a GPU accelerator, and does all that the CPU one does."""

    def setup(self, trainer: Trainer) -> None:
        pass


class CpuFsdpStrategy(FSDPStrategy):
    def _setup_model(self, model: nn.Module) -> nn.Module:
        # Lightning names the device by its index, which FSDP takes for a GPU.
        wrapped = FullyShardedDataParallel(
            model,
            mixed_precision=self.mixed_precision_config,
            sharding_strategy=self.sharding_strategy,
            device_id=torch.device("cpu"),
            **self.kwargs,
        )
        self.kwargs.pop("auto_wrap_policy")
        return super()._setup_model(wrapped)


def whole_state_in_place(module: nn.Module, world_size: int, rank0_only: bool = True) -> Any:
    """Return a context in which FSDP gathers its state without offloading it.

    Lightning has FSDP copy the state to the CPU. If the state is there already, FSDP keeps views of freed buffers.
    """
    return FullyShardedDataParallel.state_dict_type(
        module,
        StateDictType.FULL_STATE_DICT,
        FullStateDictConfig(offload_to_cpu=False, rank0_only=False),
        FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=False),
    )


class Fsdp(adapters.Amp):
    """The Trainer shards the model with its FSDP strategy, which uses FSDP1."""

    practices = ("epochs", "other_ranks")
    cpu_shims = (
        "Lightning's FSDP strategy gets a CPU accelerator that passes its test for CUDA, and names the CPU to FSDP",
        "Lightning's FSDP checkpoints gather the state without offloading it",
        "Lightning's FSDP plugin gets the CPU's autocast for a model of mixed dtypes; otherwise FSDP's casts suffice"
        if CASTS_PARAMETERS
        else "Lightning's FSDP plugin gets the CPU's autocast in place of CUDA's",
    )

    def policy(self, precision: str) -> Policy:
        policy = super().policy(precision)
        if CASTS_PARAMETERS:
            return replace(policy, weights="half", fp32_layers=("BatchNorm",))
        return replace(policy, buffers="half")

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *fsdp_adapters.FSDP1_VALUES)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if scenario.clip_norm is not None:
            return "Lightning's FSDP plugin does not clip by norm"
        return super().refuses(scenario, precision)

    def stack(self, job: Job) -> dict[str, Any]:
        plugin = FSDPPrecision(fabric_startup.PRECISIONS[job.precision])  # type: ignore[arg-type]
        if job.precision == "fp16":
            plugin.scaler = fsdp_adapters.sharded_scaler(job)  # its constructor rejects every scaler
        on_cpu = job.device.type == "cpu"
        if on_cpu:
            lightning_fsdp._get_full_state_dict_context = whole_state_in_place
            if not CASTS_PARAMETERS or fsdp_units.mixes_dtypes(job):
                plugin.forward_context = lambda: torch.autocast("cpu", job.dtype)  # type: ignore[method-assign]
        strategy_class = CpuFsdpStrategy if on_cpu else FSDPStrategy
        strategy = strategy_class(
            auto_wrap_policy=fsdp_adapters.wrap_policy(job),
            **offers.chosen(job.scenario, "fsdp"),
            **fabric_startup.launched(),
        )
        return {"accelerator": CpuAsCuda() if on_cpu else "cuda", "strategy": strategy, "plugins": [plugin]}

    def state(self, job: Job, trainer: Trainer) -> State:
        assert trainer.model
        return fsdp1_state(job, trainer.model, trainer.optimizers[0], scale=adapters.scale_of(trainer))
