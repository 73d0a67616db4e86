"""Lightning Fabric under DDP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy

from halfcheck import FactorValue, Job, Policy, Scenario, State, StepStrategy
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.fabric import startup


class Amp(StepStrategy):
    """Fabric runs its documented loop with a mixed-precision plugin, over DDP."""

    packages: tuple[str, ...] = ("lightning",)
    cpu_shims: tuple[str, ...] = (startup.FP16_SHIM,)
    later_optimizers: Sequence[Any] = ()

    def policy(self, precision: str) -> Policy:
        features = scaled.FEATURES | {"half_init"}
        policy = Policy(scaler=scaled.scaler_policy(precision), scheduler_on_skip="advances", features=features)
        return offers.practices(self, policy, *scaled.UNDER_DDP, "two_optimizers", "load_weights")

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scaled.ddp_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return startup.refuses_clipping(scenario, precision)

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def stack(self, job: Job) -> dict[str, Any]:
        """Return Fabric's accelerator, strategy and precision."""
        self.scaler = scaled.grad_scaler(job) if job.precision == "fp16" else None
        return {
            "accelerator": job.device.type,
            "strategy": DDPStrategy(**startup.launched(), **scaled.ddp_settings(job)),
            "plugins": [MixedPrecision(startup.PRECISIONS[job.precision], job.device.type, self.scaler)],  # type: ignore[arg-type]
        }

    def setup(self, job: Job) -> None:
        self.fabric = Fabric(**self.stack(job), **startup.layout(job))
        self.fabric.launch()
        if job.scenario.half_init:
            with self.fabric.init_module():
                model = job.create_model()
            job.load_weights(model)
        else:
            model = job.model()
        self.parameters = job.parameters(model)
        self.inner, *later = job.optimizers(self.parameters)
        self.scheduler = job.scheduler(self.inner)
        self.model, self.optimizer, *self.later_optimizers = self.fabric.setup(model, self.inner, *later)
        self.norm: Any = None

    def step(self, batches: list[Any]) -> None:
        fabric = self.fabric
        scenario = self.job.scenario
        for index, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(self.model, enabled=index < len(batches)):
                fabric.backward(self.model(batch) / len(batches))
        if scenario.clip_norm is not None:
            self.norm = fabric.clip_gradients(
                self.model, self.optimizer, max_norm=scenario.clip_norm, error_if_nonfinite=False
            )
        if scenario.clip_value is not None:
            fabric.clip_gradients(self.model, self.optimizer, clip_val=scenario.clip_value)
        for optimizer in (self.optimizer, *self.later_optimizers):
            optimizer.step()
            optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def evaluate(self, batch: Any) -> None:
        with scaled.evaluating(self.model):
            self.model(batch)

    def state(self) -> State:
        scale = self.scaler.get_scale() if self.scaler else None
        return State.of(self.parameters, [self.inner, *self.later_optimizers], scale=scale, grad_norm=self.norm)

    def parts(self) -> dict[str, Any]:
        """Return the objects for the checkpoint. Fabric saves only what it is handed."""
        parts = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
            **{f"optimizer {number}": each for number, each in enumerate(self.later_optimizers, 2)},
        }
        return {name: part for name, part in parts.items() if part is not None}

    def save(self, folder: Path) -> None:
        self.fabric.save(folder / "last.ckpt", self.parts())

    def load(self, folder: Path) -> None:
        parts = {"model": self.model} if self.job.scenario.load == "weights" else self.parts()
        self.fabric.load(folder / "last.ckpt", parts)
