"""Lightning's Trainer, which owns the loop, under DDP."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from halfcheck import Job, Policy, Scenario, State, Strategy
from halfcheck_strategies import lightning_common as common
from halfcheck_strategies import scaled


class Batches:
    """As long as the whole run, so that after a resume the Trainer's count and the data stay in step."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return self.job.scenario.steps * self.job.scenario.accumulation

    def __iter__(self) -> Iterator[Any]:
        return (batch for batches in self.job.steps() for batch in batches)


class Module(LightningModule):
    def __init__(self, job: Job, adapter: "Amp") -> None:
        super().__init__()
        self.job, self.adapter = job, adapter
        self.task: Any = None if job.scenario.half_init else job.model()

    def configure_model(self) -> None:
        if self.task is None:
            self.task = self.job.create_model()
            self.adapter.load_weights(self.job, self.task)

    def configure_optimizers(self) -> Any:
        optimizer = self.job.optimizer(self.job.parameters(self))
        if scheduler := self.job.scheduler(optimizer):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
        return optimizer

    def training_step(self, batch: Any, index: int) -> Any:
        return self.task(batch)

    def ends_step(self, index: int) -> bool:
        return (index + 1) % self.job.scenario.accumulation == 0

    def on_train_start(self) -> None:
        self.job.record(lambda: self.adapter.state(self.job, self.trainer))

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if self.ends_step(index):
            self.job.record(lambda: self.adapter.state(self.job, self.trainer))
            if self.job.should_save:
                self.trainer.save_checkpoint(self.job.checkpoint / "last.ckpt")


class ManualModule(Module):
    def __init__(self, job: Job, adapter: "Amp") -> None:
        super().__init__(job, adapter)
        self.automatic_optimization = False

    def training_step(self, batch: Any, index: int) -> None:
        optimizer: Any = self.optimizers()
        self.manual_backward(self.task(batch) / self.job.scenario.accumulation)
        if self.ends_step(index):
            if settings := clipping(self.job.scenario):
                self.clip_gradients(optimizer, **settings)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler := self.lr_schedulers():
                scheduler.step()  # type: ignore[union-attr]


def clipping(scenario: Scenario) -> dict[str, Any]:
    if limit := scenario.clip_norm or scenario.clip_value:
        return {
            "gradient_clip_val": limit,
            "gradient_clip_algorithm": "norm" if scenario.clip_norm else "value",
        }
    return {}


class Amp(Strategy):
    packages: tuple[str, ...] = ("lightning",)
    cpu_shims: tuple[str, ...] = (common.FP16_SHIM,)
    module = Module

    def policy(self, precision: str) -> Policy:
        features = scaled.FEATURES | {"half_init"}
        return Policy(scaler=scaled.scaler_policy(precision), scheduler_on_skip="advances", features=features)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        fused = precision == "fp16" and scenario.optimizer.kernel == "fused"
        return "Lightning does not clip for a fused optimizer" if fused and clipping(scenario) else None

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def stack(self, job: Job) -> dict[str, Any]:
        """Return the Trainer's accelerator, strategy and precision."""
        scaler = scaled.grad_scaler(job) if job.precision == "fp16" else None
        return {
            "accelerator": job.device.type,
            "strategy": DDPStrategy(**common.launched(), **scaled.ddp_settings(job)),
            "plugins": [MixedPrecision(common.PRECISIONS[job.precision], job.device.type, scaler)],  # type: ignore[arg-type]
        }

    def automatic(self, scenario: Scenario) -> dict[str, Any]:
        return {"accumulate_grad_batches": scenario.accumulation, **clipping(scenario)}

    def load_weights(self, job: Job, model: nn.Module) -> None:
        job.load_weights(model)

    def state(self, job: Job, trainer: Trainer) -> State:
        return State.of(job.parameters(trainer.lightning_module), trainer.optimizers[0], scale=scale_of(trainer))

    def train(self, job: Job) -> None:
        trainer = Trainer(
            **self.stack(job),
            **common.layout(job),
            **self.automatic(job.scenario),
            max_epochs=1,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        checkpoint = job.checkpoint / "last.ckpt" if job.resuming else None
        trainer.fit(self.module(job, self), Batches(job), ckpt_path=checkpoint)


def scale_of(trainer: Trainer) -> float | None:
    scaler: torch.amp.GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler.get_scale() if scaler else None


class Manual(Amp):
    module = ManualModule

    def automatic(self, scenario: Scenario) -> dict[str, Any]:
        return {}
