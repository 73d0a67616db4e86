"""Hugging Face's Trainer over DeepSpeed."""

from dataclasses import replace
from typing import Any

from halfcheck import Job, Policy, Scenario, State
from halfcheck_strategies import accelerate_common as common
from halfcheck_strategies import deepspeed, deepspeed_setup, deepspeed_state, hf_trainer, hf_training, offers

# As its documentation advises, the Trainer fills these in from its arguments.
AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")


class OverDeepSpeed(hf_trainer.Ddp):
    cpu_shims = (*deepspeed_setup.CPU_SHIMS, common.SHARDING_SHIM)

    def __init__(self, engine: deepspeed.DeepSpeed) -> None:
        self.engine = engine

    @property
    def packages(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().packages, "deepspeed")

    def policy(self, precision: str) -> Policy:
        policy = self.engine.engine_policy(precision)
        policy = replace(policy, short_window="mean", features=policy.features - {"half_init"})
        return offers.practices(self, policy, "epochs", "export")

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed.keeping_buffers(super().policy_in(scenario, precision), scenario)

    def warm_up(self, device: str) -> None:
        deepspeed_setup.warm_up(device)

    def make_trainer(self, job: Job) -> Any:
        deepspeed_setup.start(job)
        common.pretend_gpus(job)
        return hf_training.make_trainer(job, deepspeed=self.engine.config(job) | AUTO)

    def state(self, job: Job, trainer: Any) -> State:
        engine, skipped = trainer.model_wrapped, trainer.accelerator.optimizer_step_was_skipped
        return deepspeed.with_export(deepspeed_state.read(engine, job.parameters(trainer.model), skipped), job)


zero2 = OverDeepSpeed(deepspeed.zero2)
zero3 = OverDeepSpeed(deepspeed.zero3)
