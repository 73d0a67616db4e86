"""Lightning's Trainer over DeepSpeed. Here 16-mixed means DeepSpeed's own fp16."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.deepspeed import adapters as deepspeed_adapters
from halfcheck_strategies.deepspeed import startup as deepspeed_startup
from halfcheck_strategies.deepspeed.state import read_state
from halfcheck_strategies.fabric import startup as fabric_startup
from halfcheck_strategies.lightning import adapters


class LightningCpus(CPUAccelerator):
    """A CPU accelerator whose devices have an index, as GPUs do."""

    get_parallel_devices = staticmethod(fabric_startup.numbered_cpus)  # type: ignore[assignment]


class LightningCpuStrategy(DeepSpeedStrategy):
    """The DeepSpeed strategy, without its test for CUDA."""

    setup_environment = DDPStrategy.setup_environment


class LightningOverDeepSpeed(adapters.Amp):
    """The Trainer drives an engine that has the config of one of the DeepSpeed strategies."""

    packages = ("lightning", "deepspeed")
    cpu_shims = (*deepspeed_startup.CPU_SHIMS, fabric_startup.DEEPSPEED_SHIM)

    def __init__(self, engine: deepspeed_adapters.DeepSpeed) -> None:
        self.engine = engine

    def policy(self, precision: str) -> Policy:
        policy = self.engine.engine_policy(precision)
        features = policy.features | {"half_init"}
        policy = replace(
            policy, created_in_half=self.engine.stage == 3, scheduler_on_skip="advances", features=features
        )
        return offers.practices(self, policy, "export")  # the engine is never told of an epoch's end

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed_adapters.keeping_buffers(self.policy(precision), scenario)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *self.engine.setting_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return None  # DeepSpeed does the clipping

    def warm_up(self, device: str) -> None:
        deepspeed_startup.warm_up(device)

    def stack(self, job: Job) -> dict[str, Any]:
        deepspeed_startup.shim(job.device.type)
        config = self.engine.config_with_settings(job)
        for key in ("gradient_accumulation_steps", "gradient_clipping"):  # the Trainer writes these
            del config[key]
        on_cpu = job.device.type == "cpu"
        strategy_class = LightningCpuStrategy if on_cpu else DeepSpeedStrategy
        return {
            "accelerator": LightningCpus() if on_cpu else "cuda",
            "strategy": strategy_class(config=config, **fabric_startup.launched()),
            "plugins": [DeepSpeedPrecision(fabric_startup.PRECISIONS[job.precision])],  # type: ignore[arg-type]
        }

    def load_weights(self, job: Job, model: nn.Module) -> None:
        deepspeed_adapters.load_weights(job, model)

    def state(self, job: Job, trainer: Trainer) -> State:
        engine: Any = trainer.strategy.model
        state = read_state(engine, job.parameters(engine), skipped=not engine.was_step_applied())
        return deepspeed_adapters.with_export(state, job)


zero2 = LightningOverDeepSpeed(deepspeed_adapters.zero2)
zero3 = LightningOverDeepSpeed(deepspeed_adapters.zero3)
