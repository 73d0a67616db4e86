"""The DeepSpeed engine: every ZeRO stage, offload, and torch_autocast mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from halfcheck import FactorValue, Job, Policy, ScalerPolicy, Scenario, State, StepStrategy
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.deepspeed import checkpoints, scenarios, startup
from halfcheck_strategies.deepspeed.startup import VERSION, deepspeed
from halfcheck_strategies.deepspeed.state import grad_scaler, read_state, strategy_name

BUCKET = 2**16  # elements; the default of 5e8 would have every rank allocate a gigabyte


@dataclass
class DeepSpeed(StepStrategy):
    """Drives a DeepSpeed engine directly. The instances at the end of this module are the strategies."""

    stage: int
    offload: bool = False
    autocast: bool = False
    fp32_accumulation: bool = False

    packages = ("deepspeed",)
    cpu_shims = startup.CPU_SHIMS

    def __post_init__(self) -> None:
        if self.fp32_accumulation:
            self.precisions = ("bf16",)

    @property
    def same_as(self) -> str:  # type: ignore[override]
        return strategy_name(self.stage, self.autocast)

    def policy(self, precision: str) -> Policy:
        practices = ["epochs", "side_loss", "load_weights"]
        # ZeRO steps flat partitions, and every rank has to reduce the same gradients in the same order.
        practices += ["export", "other_ranks"] if self.stage else ["idle_ranks", "shaped_optimizer"]
        return offers.practices(self, self.engine_policy(precision), *practices)

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return keeping_buffers(self.policy(precision), scenario)

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *scenarios.offered(self.stage, self._has_muon))

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scenarios.own_values(self.stage, self._has_muon), *self.setting_values())

    def setting_values(self) -> list[FactorValue]:
        """Return the config's settings as values of factors, which any framework around the engine offers too."""
        return scenarios.setting_values(self.stage)

    @property
    def _has_muon(self) -> bool:
        return not (self.offload or self.fp32_accumulation)

    def engine_policy(self, precision: str) -> Policy:
        """Return what the engine promises, whoever drives it."""
        features = {"clip_norm", "scheduler", "resume"}
        if self.autocast:
            scaler = ScalerPolicy() if precision == "fp16" else None
            return Policy(scaler=scaler, short_window="full", features=frozenset(features))
        features |= {"static_scale", "floor"}
        if self.stage or Version("0.20.2") <= VERSION:
            features.add("hysteresis")
        if self.stage == 3:
            features.add("half_init")
        if self.offload or not self.stage:
            features.add("own_adam")
        scaler = ScalerPolicy(
            grows_late=not self.stage or Version("0.17.1") <= VERSION,
            floor_error="already at minimum" if self.stage else None,
        )
        return Policy(
            weights="half",
            created_in_half=True,
            scaler=scaler if precision == "fp16" else None,
            skips_without_scaler=True,
            short_window="full",
            # DeepSpeed's CPU kernel for Adam keeps a running product of the betas, and rebuilds it by pow.
            bitwise_resume=not self.offload and self.stage > 0,
            features=frozenset(features),
        )

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if self.autocast and Version("0.17.2") > VERSION:  # such a release ignores the key, and trains in fp32
            return f"torch_autocast needs DeepSpeed 0.17.2, and this is {VERSION}"
        return scenarios.refuses(scenario, self.offload)

    def warm_up(self, device: str) -> None:
        startup.warm_up(device)

    def prepare(self, scenario: Scenario, device: str) -> None:
        if scenario.optimizer.kernel == "own" and scenario.optimizer.kind != "muon":
            startup.build("CPUAdamBuilder" if self.offload else "FusedAdamBuilder")

    def config(self, job: Job) -> dict[str, Any]:
        """Return the DeepSpeed config for a job."""
        scenario = job.scenario
        scaling = scenario.scaling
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
            if self.stage == 3:
                zero["offload_param"] = {"device": "cpu"}
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": scenario.accumulation,
            "gradient_clipping": scenario.clip_norm or 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        if job.resuming and scenario.load == "other_ranks":
            config["checkpoint"] = {"load_universal": True}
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

    def config_with_settings(self, job: Job) -> dict[str, Any]:
        """Return the config for a framework around the engine, which sees to accumulation and schedules itself."""
        return scenarios.with_settings(offers.chosen(job.scenario, scenarios.UNDER), self.config(job))

    def optimizer(self, job: Job, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        settings = job.scenario.optimizer
        if settings.kernel != "own":
            return job.optimizer(parameters)
        self.prepare(job.scenario, job.device.type)
        groups = settings.param_groups(parameters)
        decoupled = settings.kind == "adamw"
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
        if "optimizer" in config:
            torch.compiler.set_stance("force_eager")  # compiling Muon's update would take a minute in every case
            return deepspeed.initialize(model=model, model_parameters=[*self.parameters.values()], config=config)[0]
        optimizer = self.optimizer(job, self.parameters)
        scheduler = None if "scheduler" in config else job.scheduler(optimizer)
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]

    def setup(self, job: Job) -> None:
        startup.start(job)
        config = scenarios.with_own(job.scenario, self.config(job))
        model = self.model(job, config)
        self.parameters = job.parameters(model)
        self.engine = self.initialize(job, model, config)
        if scaler := grad_scaler(self.engine):  # the config has no keys for this scaler
            scaling = job.scenario.scaling
            scaler.load_state_dict(
                scaler.state_dict() | {"scale": scaling.initial, "growth_interval": scaling.interval}
            )

    def forward(self, batch: Any) -> torch.Tensor:
        job = self.job
        if not self.autocast:
            batch = job.to_half(batch)
        loss = self.engine(batch)
        if "side_loss" not in job.scenario.needs:
            return loss
        with torch.autocast(job.device.type, job.dtype, enabled=self.autocast):
            return loss + job.side_loss(batch)

    def step(self, batches: list[Any]) -> None:
        engine = self.engine
        calling = self.job.scenario.option("calling")
        by_hand = calling in ("several_backwards", "accumulate_by_hand")
        for index, batch in enumerate(batches, 1):
            if calling == "accumulate_by_hand" or (self.job.scenario.epoch and not by_hand):
                engine.set_gradient_accumulation_boundary(index == len(batches))
            loss = self.forward(batch)
            if calling == "plain_backward":
                engine.scale(loss).backward()
            else:
                engine.backward(loss / self.job.scenario.accumulation if by_hand else loss)
            if index == len(batches) or not by_hand:
                engine.step()

    def evaluate(self, batch: Any) -> None:
        with scaled.evaluating(self.engine):
            self.forward(batch)

    def state(self) -> State:
        job = self.job
        state = read_state(self.engine, self.parameters, skipped=not self.engine.was_step_applied())
        if job.resuming and job.scenario.load == "other_ranks":
            return replace(state, exported=checkpoints.read_by_helper(self.parameters))
        return with_export(state, job)

    def save(self, folder: Path) -> None:
        universal = self.job.scenario.load == "other_ranks"
        self.engine.save_checkpoint(str(folder), client_state=checkpoints.CLIENT_STATE if universal else {})

    def load(self, folder: Path) -> None:
        scenario = self.job.scenario
        if scenario.load == "other_ranks":
            checkpoints.load_universal(self.engine, folder)
        elif scenario.option("module_only"):
            self.engine.load_checkpoint(str(folder), load_module_only=True)
        else:
            self.engine.load_checkpoint(str(folder), load_optimizer_states=scenario.load != "weights")


def keeping_buffers(policy: Policy, scenario: Scenario) -> Policy:
    """Add to a policy DeepSpeed's promise to leave buffers in fp32.

    Only one scenario is held to that promise, so that older releases, which break it, fail only there.
    """
    return replace(policy, buffers="kept") if scenario.workload == "waves" else policy


def with_export(state: State, job: Job) -> State:
    """Add the fp32 model that zero_to_fp32 makes of the checkpoint, if the job asks for it now."""
    return replace(state, exported=checkpoints.exported(job.checkpoint)) if job.should_export else state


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
