"""PyTorch's two FSDPs: fp32 shards, gathered in half precision for each layer."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.scaled import Scaled, scaler_settings
from halfcheck_strategies.fsdp import units as fsdp_units
from halfcheck_strategies.fsdp.state import fsdp1_state, fsdp2_state

WHOLE = states.StateDictOptions(full_state_dict=True)
FSDP1_SETTINGS: dict[str, dict[str, Any]] = {
    "shard_grad_op": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "no_shard": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "forward_prefetch": {"forward_prefetch": True},
    "no_backward_prefetch": {"backward_prefetch": None},
}
FSDP2_SETTINGS = {"no_reshard": {"reshard_after_forward": False}}
HYBRID_SETTINGS = {"no_all_reduce": {"no_all_reduce": True}}
SETTINGS: dict[str, dict[str, Any]] = {"reduce_fp32": {"reduce_dtype": torch.float32}, "no_sync": {"no_sync": True}}

FSDP1_VALUES = offers.setting_values(FSDP1_SETTINGS, "fsdp")
FSDP2_VALUES = offers.setting_values(FSDP2_SETTINGS, "fsdp")


def wrap_policy(job: Job) -> Any:
    units = fsdp_units.units_of_one_dtype(job)
    return CustomPolicy(lambda module: module in units)


def sharded_scaler(job: Job) -> ShardedGradScaler:
    return ShardedGradScaler(job.device.type, **scaler_settings(job))


def fsdp2_refuses(scenario: Scenario) -> str | None:
    """Return why FSDP2 cannot run a scenario, or None if it can."""
    if torch.__version__ < "2.8" and not torch.cuda.device_count():
        return "on a CPU, FSDP2 needs torch 2.8, whose gloo can average"
    if scenario.optimizer.kind == "adafactor":
        return "DTensor cannot square a sharded norm in place, as Adafactor does"
    if scenario.optimizer.kind == "sgd" and scenario.optimizer.kernel == "fused":
        return "DTensor has no sharding rule for fused SGD"
    return None


class FullState:
    """The unsharded state of a model and its optimizer, as one part of a checkpoint."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = states.get_state_dict(self.model, self.optimizer, options=WHOLE)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        states.set_state_dict(self.model, self.optimizer, **state, options=WHOLE)


class Fsdp(Scaled):
    """A base for both FSDPs, which declare the same policy and save the same checkpoints."""

    def policy(self, precision: str) -> Policy:
        policy = replace(super().policy(precision), weights="half", fp32_layers=("BatchNorm",))
        return offers.practices(self, policy, "epochs", "load_weights", "export", "other_ranks")

    def load(self, folder: Path) -> None:
        if self.job.scenario.load != "weights":
            return super().load(folder)
        saved = torch.load(folder / "state.pt", map_location="cpu", weights_only=False)["whole"]
        states.set_model_state_dict(self.model, saved["model_state_dict"], options=WHOLE)

    def clip_norm(self, limit: float) -> torch.Tensor:
        norm = super().clip_norm(limit)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm  # older releases read only this rank's part

    def reported(self) -> dict[str, Any]:
        exported = states.get_model_state_dict(self.model, options=WHOLE) if self.job.should_export else None
        return super().reported() | {"exported": exported}

    def parts(self) -> dict[str, Any]:
        return {
            "whole": FullState(self.model, self.optimizer),
            "scheduler": self.scheduler,
            "scaler": self.scaler,
        }


def _reduce_dtype(job: Job) -> torch.dtype:
    return offers.chosen(job.scenario).get("reduce_dtype", job.dtype)


class Fsdp1(Fsdp):
    """FSDP1 wraps each unit in a FullyShardedDataParallel, which flattens its weights into one tensor."""

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *offers.settings(FSDP1_SETTINGS, "fsdp"), *offers.settings(SETTINGS))

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *FSDP1_VALUES, *offers.setting_values(SETTINGS))

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if offers.chosen(self.job.scenario).get("no_sync") and not last:
            return self.model.no_sync()
        return nullcontext()

    def wrap(self, job: Job) -> nn.Module:
        casts = fsdp_units.mixes_dtypes(job)  # a layer that feeds an adapter sees its fp32 shard, and casts to that
        return FullyShardedDataParallel(
            job.model(),
            auto_wrap_policy=wrap_policy(job),
            mixed_precision=MixedPrecision(
                param_dtype=job.dtype,
                reduce_dtype=_reduce_dtype(job),
                buffer_dtype=job.dtype,
                cast_forward_inputs=casts,
            ),
            device_id=job.device,
            use_orig_params=True,
            **offers.chosen(job.scenario, "fsdp"),
        )

    def make_scaler(self, job: Job) -> torch.amp.GradScaler:
        return sharded_scaler(job)

    def clip_norm(self, limit: float) -> torch.Tensor:
        return self.model.clip_grad_norm_(limit)

    def state(self) -> State:
        return fsdp1_state(self.job, self.model, self.optimizer, **self.reported())


class Fsdp2(Fsdp):
    """FSDP2 shards each weight by its rows, as a DTensor."""

    def policy(self, precision: str) -> Policy:
        return offers.practices(self, super().policy(precision), "shaped_optimizer")

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *offers.settings(FSDP2_SETTINGS, "fsdp"), *offers.settings(SETTINGS))

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *FSDP2_VALUES, *offers.setting_values(SETTINGS))

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return fsdp2_refuses(scenario)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        if offers.chosen(self.job.scenario).get("no_sync"):
            self.model.set_requires_gradient_sync(last)
        yield

    def mesh(self, job: Job) -> DeviceMesh:
        return init_device_mesh(job.device.type, (job.world_size,))

    def wrap(self, job: Job) -> nn.Module:
        return self.shard(job, self.mesh(job))

    def shard(self, job: Job, mesh: DeviceMesh) -> nn.Module:
        model = job.model()
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # FSDP2 leaves its buffers in fp32
                fully_shard(module, mesh=mesh)
        precision = MixedPrecisionPolicy(param_dtype=job.dtype, reduce_dtype=_reduce_dtype(job))
        for module in [*fsdp_units.units(job), model]:
            fully_shard(module, mesh=mesh, mp_policy=precision, **offers.chosen(job.scenario, "fsdp"))
        return model

    def state(self) -> State:
        return fsdp2_state(self.parameters, self.optimizer, **self.reported())


class Hybrid(Fsdp2):
    """FSDP2 shards each weight within each half of the ranks, and the halves are replicas."""

    same_as = "fsdp2"
    rank_multiple = 2

    def policy(self, precision: str) -> Policy:
        policy = super().policy(precision)
        return replace(policy, features=policy.features - {"other_ranks"})  # half of the ranks may be an odd number

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *super().scenarios(), *offers.settings(HYBRID_SETTINGS))

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *super().factor_values(), *offers.setting_values(HYBRID_SETTINGS))

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        if offers.chosen(self.job.scenario).get("no_all_reduce"):
            self.model.set_requires_all_reduce(last)
        with super().accumulating(last):
            yield

    def mesh(self, job: Job) -> DeviceMesh:
        return init_device_mesh(job.device.type, (2, job.world_size // 2), mesh_dim_names=("replicate", "shard"))
