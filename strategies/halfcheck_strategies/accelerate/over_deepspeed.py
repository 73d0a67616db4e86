"""Accelerate over DeepSpeed, which accumulates and clips as its config says."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.accelerate import adapters, startup
from halfcheck_strategies.common import offers
from halfcheck_strategies.deepspeed import adapters as deepspeed_adapters
from halfcheck_strategies.deepspeed import startup as deepspeed_startup
from halfcheck_strategies.deepspeed.state import read_state


class AccelerateOverDeepSpeed(adapters.Accelerate):
    """Accelerate drives an engine that has the config of one of the DeepSpeed strategies."""

    offers_all = True
    packages = ("accelerate", "deepspeed")
    cpu_shims = (*deepspeed_startup.CPU_SHIMS, startup.SHARDING_SHIM)

    def __init__(self, engine: deepspeed_adapters.DeepSpeed) -> None:
        self.engine = engine

    def policy(self, precision: str) -> Policy:
        policy = replace(self.engine.engine_policy(precision), scheduler_per_rank=True)
        return offers.practices(self, policy, "epochs", "export")

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed_adapters.keeping_buffers(self.policy(precision), scenario)

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *offers.settings(adapters.SETTINGS))  # here every backward call may step

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *adapters.own_values(), *self.engine.setting_values())

    def warm_up(self, device: str) -> None:
        deepspeed_startup.warm_up(device)

    def make_accelerator(self, job: Job, **arguments: Any) -> Any:
        deepspeed_startup.shim(job.device.type)
        startup.pretend_gpus(job)
        return Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self.engine.config_with_settings(job)), **arguments
        )

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(self.job.to_half(batch))

    def state(self) -> State:
        state = read_state(self.model, self.parameters, self.accelerator.optimizer_step_was_skipped)
        return deepspeed_adapters.with_export(state, self.job)


zero2 = AccelerateOverDeepSpeed(deepspeed_adapters.zero2)
