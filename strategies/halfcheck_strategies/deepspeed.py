"""The DeepSpeed engine: every ZeRO stage, offload, and torch_autocast mode."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from halfcheck import Job, Policy, ScalerPolicy, Scenario, State, StepStrategy
from halfcheck_strategies import deepspeed_layout, deepspeed_setup, deepspeed_state
from halfcheck_strategies.deepspeed_setup import deepspeed

VERSION = Version(Version(deepspeed.__version__).base_version)
BUCKET = 2**16  # elements; the default of 5e8 would have every rank allocate a gigabyte


@dataclass
class DeepSpeed(StepStrategy):
    stage: int
    offload: bool = False
    autocast: bool = False
    fp32_accumulation: bool = False

    packages = ("deepspeed",)
    cpu_shims = deepspeed_setup.CPU_SHIMS

    def __post_init__(self) -> None:
        if self.fp32_accumulation:
            self.precisions = ("bf16",)

    @property
    def same_as(self) -> str:  # type: ignore[override]
        if self.autocast:
            return "deepspeed_autocast" if self.stage == 2 else f"deepspeed_autocast_zero{self.stage}"
        return f"deepspeed_zero{self.stage}"

    def policy(self, precision: str) -> Policy:
        features = {"clip_norm", "scheduler", "resume"}
        if self.autocast:
            scaler = ScalerPolicy() if precision == "fp16" else None
            return Policy(scaler=scaler, skips_without_scaler=False, features=frozenset(features))
        features |= {"static_scale", "floor"}
        features |= {"hysteresis"} if self.stage or Version("0.20.2") <= VERSION else set()
        features |= {"half_init"} if self.stage == 3 else set()
        features |= {"own_adam"} if self.offload or not self.stage else set()
        scaler = ScalerPolicy(
            grows_late=not self.stage or Version("0.17.1") <= VERSION,
            floor_error="already at minimum" if self.stage else None,
        )
        return Policy(
            weights="half",
            created_in_half=True,
            scaler=scaler if precision == "fp16" else None,
            skips_without_scaler=True,
            # DeepSpeed's CPU kernel for Adam keeps a running product of the betas, and rebuilds it by pow.
            bitwise_resume=not self.offload and self.stage > 0,
            features=frozenset(features),
        )

    def warm_up(self, device: str) -> None:
        deepspeed_setup.warm_up(device)

    def prepare(self, scenario: Scenario, device: str) -> None:
        if scenario.optimizer.kernel == "own":
            deepspeed_setup.build("CPUAdamBuilder" if self.offload else "FusedAdamBuilder")

    def config(self, job: Job) -> dict[str, Any]:
        scenario, scaling = job.scenario, job.scenario.scaling
        bucket = scenario.bucket or BUCKET
        zero: dict[str, Any] = {
            "stage": self.stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        }
        if self.stage == 3:  # by default, parameters as small as ours would never be released
            zero |= {"stage3_param_persistence_threshold": 4, "stage3_prefetch_bucket_size": bucket}
        if self.offload:
            zero["offload_optimizer"] = {"device": "cpu"}
            zero |= {"offload_param": {"device": "cpu"}} if self.stage == 3 else {}
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": scenario.accumulation,
            "gradient_clipping": scenario.clip_norm or 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        if self.autocast:
            return config | {"torch_autocast": {"enabled": True, "dtype": str(job.dtype).removeprefix("torch.")}}
        config["data_types"] = {"grad_accum_dtype": "fp32"} if self.fp32_accumulation else {}
        if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in job.model().modules()):
            # Newer releases leave buffers in fp32 unless told, and BatchNorm rejects those beside half weights.
            config["data_types"]["buffer_dtype"] = job.precision
        if job.precision == "bf16":
            return config | {"bf16": {"enabled": True}}
        return config | {
            "fp16": {
                "enabled": True,
                "loss_scale": scaling.initial if scaling.mode == "static" else 0,
                "initial_scale_power": int(scaling.initial).bit_length() - 1,
                "loss_scale_window": scaling.interval,
                "hysteresis": scaling.hysteresis,
                "consecutive_hysteresis": scaling.refill_hysteresis,
                "min_loss_scale": scaling.floor or 1,
            }
        }

    def optimizer(self, job: Job, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        settings = job.scenario.optimizer
        if settings.kernel != "own":
            return job.optimizer(parameters)
        self.prepare(job.scenario, job.device.type)
        groups, decoupled = settings.param_groups(parameters), settings.kind == "adamw"
        if self.offload:
            return deepspeed.ops.adam.DeepSpeedCPUAdam(groups, adamw_mode=decoupled)
        return deepspeed.ops.adam.FusedAdam(groups, adam_w_mode=decoupled)

    def model(self, job: Job, config: dict[str, Any]) -> nn.Module:
        if not job.scenario.half_init:
            return job.model()
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = job.create_model()
        load_weights(job, model)
        return model

    def initialize(self, job: Job, model: nn.Module, config: dict[str, Any]) -> Any:
        optimizer = self.optimizer(job, self.parameters)
        scheduler = job.scheduler(optimizer)
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]

    def setup(self, job: Job) -> None:
        deepspeed_setup.start(job)
        config = self.config(job)
        model = self.model(job, config)
        self.parameters = job.parameters(model)
        self.engine = self.initialize(job, model, config)
        if scaler := deepspeed_layout.grad_scaler(self.engine):  # it has no config keys
            scaling = job.scenario.scaling
            scaler.load_state_dict(
                scaler.state_dict() | {"scale": scaling.initial, "growth_interval": scaling.interval}
            )

    def step(self, batches: list[Any]) -> None:
        for batch in batches:
            self.engine.backward(self.engine(batch if self.autocast else self.job.to_half(batch)))
            self.engine.step()

    def state(self) -> State:
        return deepspeed_state.read(self.engine, self.parameters, skipped=not self.engine.was_step_applied())

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        self.engine.load_checkpoint(str(folder))


def load_weights(job: Job, model: nn.Module) -> None:
    """Load the workload's weights into a model that zero.Init may have partitioned."""
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        job.load_weights(model)


zero0 = DeepSpeed(0)
zero1 = DeepSpeed(1)
zero1_fp32_accum = DeepSpeed(1, fp32_accumulation=True)
zero2 = DeepSpeed(2)
zero3 = DeepSpeed(3)
zero2_offload = DeepSpeed(2, offload=True)
zero3_offload = DeepSpeed(3, offload=True)
autocast = DeepSpeed(2, autocast=True)
autocast_zero0 = DeepSpeed(0, autocast=True)
autocast_zero1 = DeepSpeed(1, autocast=True)
autocast_zero3 = DeepSpeed(3, autocast=True)
