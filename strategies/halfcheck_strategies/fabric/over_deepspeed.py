"""Lightning Fabric over DeepSpeed, which clips as its config says."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.plugins import DeepSpeedPrecision
from lightning.fabric.strategies import DDPStrategy, DeepSpeedStrategy

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.deepspeed import adapters as deepspeed_adapters
from halfcheck_strategies.deepspeed import scenarios as deepspeed_scenarios
from halfcheck_strategies.deepspeed import startup as deepspeed_startup
from halfcheck_strategies.deepspeed.state import read_state
from halfcheck_strategies.fabric import adapters, startup

BY_HAND = (("calling", "accumulate_by_hand"),)


class FabricCpus(CPUAccelerator):
    """A CPU accelerator whose devices have an index, as GPUs do."""

    get_parallel_devices = staticmethod(startup.numbered_cpus)  # type: ignore[assignment]


class FabricCpuStrategy(DeepSpeedStrategy):
    """The DeepSpeed strategy, without its test for CUDA."""

    setup_environment = DDPStrategy.setup_environment


class FabricOverDeepSpeed(adapters.Amp):
    """Fabric drives an engine that has the config of one of the DeepSpeed strategies."""

    packages = ("lightning", "deepspeed")
    cpu_shims = (*deepspeed_startup.CPU_SHIMS, startup.DEEPSPEED_SHIM)
    scaler = None

    def __init__(self, engine: deepspeed_adapters.DeepSpeed) -> None:
        self.engine = engine

    def policy(self, precision: str) -> Policy:
        policy = self.engine.engine_policy(precision)
        features = policy.features | {"half_init"}
        policy = replace(policy, created_in_half=False, scheduler_on_skip="advances", features=features)
        return offers.practices(self, policy, "load_weights", "export")

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        return deepspeed_adapters.keeping_buffers(self.policy(precision), scenario)

    def adapt(self, scenario: Scenario, precision: str, ranks: int) -> Scenario | None:
        """Choose how a scenario accumulates: by Fabric's documented loop, or else by DeepSpeed's config.

        A known issue makes the second way raise, which would hide what the scenarios chosen here are about.
        """
        about_more = scenario.needs or scenario.workload in ("padded", "idle_steps", "slivers")
        if (about_more or scenario.factors is not None) and not scenario.option("calling"):
            return scenario.with_options(**dict(BY_HAND))
        return scenario

    def scenarios(self) -> Sequence[Scenario]:
        plain = Scenario("accumulate_by_hand", "Fabric's documented loop", offers.SGD, accumulation=4, options=BY_HAND)
        clipped = replace(plain, name="accumulate_by_hand_clipped", workload="mlp", clip_norm=2**-5)
        return offers.scenarios(self, plain, clipped)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, offers.calling("accumulate_by_config"), *self.engine.setting_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return None  # DeepSpeed does the clipping

    def warm_up(self, device: str) -> None:
        deepspeed_startup.warm_up(device)

    def stack(self, job: Job) -> dict[str, Any]:
        deepspeed_startup.shim(job.device.type)
        on_cpu = job.device.type == "cpu"
        config = deepspeed_scenarios.with_own(job.scenario, self.engine.config(job))
        strategy_class = FabricCpuStrategy if on_cpu else DeepSpeedStrategy
        return {
            "accelerator": FabricCpus() if on_cpu else "cuda",
            "strategy": strategy_class(config=config, **startup.launched()),
            "plugins": [DeepSpeedPrecision(startup.PRECISIONS[job.precision])],  # type: ignore[arg-type]
        }

    def step(self, batches: list[Any]) -> None:
        if self.job.scenario.option("calling") == "accumulate_by_hand":
            for index, batch in enumerate(batches, 1):
                with self.fabric.no_backward_sync(self.model, enabled=index < len(batches)):
                    self.fabric.backward(self.model(self.job.to_half(batch)) / len(batches))
            self._step_optimizer()
        else:  # DeepSpeed's config has the accumulation, so the optimizer is called after each micro-batch
            for batch in batches:
                self.fabric.backward(self.model(self.job.to_half(batch)))
                self._step_optimizer()
        if self.scheduler:
            self.scheduler.step()

    def _step_optimizer(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self, batch: Any) -> None:
        super().evaluate(self.job.to_half(batch))

    def state(self) -> State:
        engine: Any = self.fabric.strategy.model  # type: ignore[attr-defined]
        state = read_state(engine, self.parameters, skipped=engine.optimizer.overflow)
        return deepspeed_adapters.with_export(state, self.job)


zero2 = FabricOverDeepSpeed(deepspeed_adapters.zero2)
