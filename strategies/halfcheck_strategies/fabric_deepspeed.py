"""Lightning Fabric over DeepSpeed, which accumulates and clips as its config says."""

from dataclasses import replace
from typing import Any

from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.plugins import DeepSpeedPrecision
from lightning.fabric.strategies import DDPStrategy, DeepSpeedStrategy

from halfcheck import Job, Policy, State
from halfcheck_strategies import deepspeed, deepspeed_setup, deepspeed_state, fabric
from halfcheck_strategies import lightning_common as common


class NumberedCpus(CPUAccelerator):
    get_parallel_devices = staticmethod(common.numbered_cpus)  # type: ignore[assignment]


class CpuDeepSpeedStrategy(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment


class OverDeepSpeed(fabric.Amp):
    packages = ("lightning", "deepspeed")
    cpu_shims = (*deepspeed_setup.CPU_SHIMS, common.DEEPSPEED_SHIM)
    scaler = None

    def __init__(self, engine: deepspeed.DeepSpeed) -> None:
        self.engine = engine

    def policy(self, precision: str) -> Policy:
        policy = self.engine.policy(precision)
        features = policy.features | {"half_init"}
        return replace(policy, created_in_half=False, scheduler_on_skip="advances", features=features)

    def warm_up(self, device: str) -> None:
        deepspeed_setup.warm_up(device)

    def stack(self, job: Job) -> dict[str, Any]:
        deepspeed_setup.shim(job.device.type)
        on_cpu = job.device.type == "cpu"
        kind = CpuDeepSpeedStrategy if on_cpu else DeepSpeedStrategy
        return {
            "accelerator": NumberedCpus() if on_cpu else "cuda",
            "strategy": kind(config=self.engine.config(job), **common.launched()),
            "plugins": [DeepSpeedPrecision(common.PRECISIONS[job.precision])],  # type: ignore[arg-type]
        }

    def step(self, batches: list[Any]) -> None:
        for batch in batches:
            self.fabric.backward(self.model(self.job.to_half(batch)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def state(self) -> State:
        engine: Any = self.fabric.strategy.model  # type: ignore[attr-defined]
        return deepspeed_state.read(engine, self.parameters, skipped=engine.optimizer.overflow)


zero2 = OverDeepSpeed(deepspeed.zero2)
