"""Hugging Face's Trainer over DeepSpeed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.accelerate import startup as accelerate_startup
from halfcheck_strategies.common import offers
from halfcheck_strategies.deepspeed import adapters as deepspeed_adapters
from halfcheck_strategies.deepspeed import startup as deepspeed_startup
from halfcheck_strategies.deepspeed.state import read_state
from halfcheck_strategies.hf_trainer import adapters, scenarios, training

# As its documentation advises, the Trainer fills these in from its arguments.
AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")


class HfTrainerOverDeepSpeed(adapters.Ddp):
    """The Trainer drives an engine that has the config of one of the DeepSpeed strategies."""

    cpu_shims = (*deepspeed_startup.CPU_SHIMS, accelerate_startup.SHARDING_SHIM)
    saves_safetensors = False

    def __init__(self, engine: deepspeed_adapters.DeepSpeed) -> None:
        self.engine = engine

    @property
    def packages(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().packages, "deepspeed")

    def policy(self, precision: str) -> Policy:
        policy = self.engine.engine_policy(precision)
        policy = replace(policy, short_window="mean", features=policy.features - {"half_init"})
        return offers.practices(self, policy, "epochs", "export")

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed_adapters.keeping_buffers(super().policy_in(scenario, precision), scenario)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scenarios.own_values(under_ddp=False), *self.engine.setting_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if scenario.workload == "hf_lora" and scenario.load == "export":
            return "under DeepSpeed, the Trainer leaves a PEFT model's frozen weights out of its checkpoints"
        return super().refuses(scenario, precision)

    def warm_up(self, device: str) -> None:
        deepspeed_startup.warm_up(device)

    def make_trainer(self, job: Job) -> Any:
        deepspeed_startup.start(job)
        accelerate_startup.pretend_gpus(job)
        return training.make_trainer(job, deepspeed=self.engine.config_with_settings(job) | AUTO)

    def state(self, job: Job, trainer: Any) -> State:
        skipped = trainer.accelerator.optimizer_step_was_skipped
        state = read_state(trainer.model_wrapped, job.parameters(trainer.model), skipped)
        return deepspeed_adapters.with_export(state, job)


zero2 = HfTrainerOverDeepSpeed(deepspeed_adapters.zero2)
zero3 = HfTrainerOverDeepSpeed(deepspeed_adapters.zero3)
