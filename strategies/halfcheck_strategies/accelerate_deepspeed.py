"""Accelerate over DeepSpeed, which accumulates and clips as its config says."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin

from halfcheck import Job, Policy, Scenario, State
from halfcheck_strategies import accelerate, deepspeed, deepspeed_setup, deepspeed_state, offers
from halfcheck_strategies import accelerate_common as common


class OverDeepSpeed(accelerate.Accelerate):
    offers_all = True
    packages = ("accelerate", "deepspeed")
    cpu_shims = (*deepspeed_setup.CPU_SHIMS, common.SHARDING_SHIM)

    def __init__(self, engine: deepspeed.DeepSpeed) -> None:
        self.engine = engine

    def policy(self, precision: str) -> Policy:
        policy = replace(self.engine.engine_policy(precision), scheduler_per_rank=True)
        return offers.practices(self, policy, "epochs", "export")

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed.keeping_buffers(self.policy(precision), scenario)

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *offers.settings(accelerate.SETTINGS))  # here every backward call may step

    def warm_up(self, device: str) -> None:
        deepspeed_setup.warm_up(device)

    def make_accelerator(self, job: Job, **arguments: Any) -> Any:
        deepspeed_setup.shim(job.device.type)
        common.pretend_gpus(job)
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self.engine.config(job)), **arguments)

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(self.job.to_half(batch))

    def state(self) -> State:
        state = deepspeed_state.read(self.model, self.parameters, self.accelerator.optimizer_step_was_skipped)
        return deepspeed.with_export(state, self.job)


zero2 = OverDeepSpeed(deepspeed.zero2)
