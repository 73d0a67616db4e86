"""Lightning's Trainer, which owns the loop, under DDP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from halfcheck import FactorValue, Job, Policy, Scenario, State, Strategy
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.fabric import startup as fabric_startup


class Epoch:
    """Yields the next epoch's micro-batches on each iteration.

    A scenario without epochs gets one as long as the run, so that the Trainer's count stays right after a resume.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._batches = (batch for batches in job.steps() for batch in batches)

    def __len__(self) -> int:
        return self.job.scenario.epoch or self.job.scenario.steps * self.job.scenario.accumulation

    def __iter__(self) -> Iterator[Any]:
        return islice(self._batches, len(self))


class Module(LightningModule):
    """Trains the job's model under automatic optimization, and records the state after each step."""

    def __init__(self, job: Job, adapter: "Amp") -> None:
        super().__init__()
        self.job = job
        self.adapter = adapter
        self.task: Any = None if job.scenario.half_init else job.model()

    def configure_model(self) -> None:
        if self.task is None:
            self.task = self.job.create_model()
            self.adapter.load_weights(self.job, self.task)

    def configure_optimizers(self) -> Any:
        optimizer, *later = self.job.optimizers(self.job.parameters(self))
        if scheduler := self.job.scheduler(optimizer):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
        return [optimizer, *later]

    def training_step(self, batch: Any, index: int) -> Any:
        return self.task(batch)

    def validation_step(self, batch: Any, index: int) -> None:
        self.task(batch)

    def ends_step(self, index: int) -> bool:
        return (index + 1) % self.job.scenario.accumulation == 0 or index + 1 == self.job.scenario.epoch

    def on_train_start(self) -> None:
        self.job.record(lambda: self.adapter.state(self.job, self.trainer))

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if self.ends_step(index):
            self.job.record(lambda: self.adapter.state(self.job, self.trainer))
            if self.job.should_save:
                self.trainer.save_checkpoint(self.job.checkpoint / "last.ckpt")


class ManualModule(Module):
    """Trains the job's model under manual optimization, and so divides, clips and steps by itself."""

    def __init__(self, job: Job, adapter: "Amp") -> None:
        super().__init__(job, adapter)
        self.automatic_optimization = False

    def training_step(self, batch: Any, index: int) -> None:
        optimizers: Any = self.optimizers()
        if not isinstance(optimizers, list):
            optimizers = [optimizers]
        self.manual_backward(self.task(batch) / self.job.scenario.accumulation)
        if self.ends_step(index):
            for optimizer in optimizers:
                if settings := clipping(self.job.scenario):
                    self.clip_gradients(optimizer, **settings)
                optimizer.step()
                optimizer.zero_grad()
            if scheduler := self.lr_schedulers():
                scheduler.step()  # type: ignore[union-attr]


def clipping(scenario: Scenario) -> dict[str, Any]:
    """Return the scenario's clipping, as keyword arguments for the Trainer or for `clip_gradients`."""
    if limit := scenario.clip_norm or scenario.clip_value:
        return {
            "gradient_clip_val": limit,
            "gradient_clip_algorithm": "norm" if scenario.clip_norm else "value",
        }
    return {}


class Amp(Strategy):
    """The Trainer runs with a mixed-precision plugin and automatic optimization, over DDP."""

    packages: tuple[str, ...] = ("lightning",)
    cpu_shims: tuple[str, ...] = (fabric_startup.FP16_SHIM,)
    module = Module
    practices: tuple[str, ...] = scaled.UNDER_DDP

    def policy(self, precision: str) -> Policy:
        features = scaled.FEATURES | {"half_init"}
        scaler = scaled.scaler_policy(precision)
        policy = Policy(scaler=scaler, scheduler_on_skip="advances", short_window="full", features=features)
        return offers.practices(self, policy, *self.practices)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scaled.ddp_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return fabric_startup.refuses_clipping(scenario, precision)

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def stack(self, job: Job) -> dict[str, Any]:
        """Return the Trainer's accelerator, strategy and precision."""
        scaler = scaled.grad_scaler(job) if job.precision == "fp16" else None
        return {
            "accelerator": job.device.type,
            "strategy": DDPStrategy(**fabric_startup.launched(), **scaled.ddp_settings(job)),
            "plugins": [MixedPrecision(fabric_startup.PRECISIONS[job.precision], job.device.type, scaler)],  # type: ignore[arg-type]
        }

    def automatic(self, scenario: Scenario) -> dict[str, Any]:
        """Return the Trainer's arguments that only automatic optimization accepts."""
        return {"accumulate_grad_batches": scenario.accumulation, **clipping(scenario)}

    def load_weights(self, job: Job, model: nn.Module) -> None:
        job.load_weights(model)

    def state(self, job: Job, trainer: Trainer) -> State:
        return State.of(job.parameters(trainer.lightning_module), trainer.optimizers, scale=scale_of(trainer))

    def train(self, job: Job) -> None:
        scenario = job.scenario
        evaluates = "evaluation" in scenario.needs
        trainer = Trainer(
            **self.stack(job),
            **fabric_startup.layout(job),
            **self.automatic(job.scenario),
            max_epochs=scenario.steps // scenario.steps_per_epoch,
            val_check_interval=scenario.accumulation if evaluates else None,
            limit_val_batches=int(evaluates),
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        checkpoint = job.checkpoint / "last.ckpt" if job.resuming else None
        validation = None
        if evaluates:
            batches: Any = [job.evaluation_batch()]
            validation = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
        trainer.fit(self.module(job, self), Epoch(job), validation, ckpt_path=checkpoint)


def scale_of(trainer: Trainer) -> float | None:
    scaler: torch.amp.GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler.get_scale() if scaler else None


class Manual(Amp):
    """The Trainer runs with a mixed-precision plugin and manual optimization, over DDP."""

    module = ManualModule
    practices = (*scaled.UNDER_DDP, "two_optimizers")

    def automatic(self, scenario: Scenario) -> dict[str, Any]:
        return {}


class Bf16True(Amp):
    """Lightning casts the model to bf16, and the optimizer updates those weights."""

    precisions = ("bf16",)
    cpu_shims = ()
    offers_all = True

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), weights="half", masters=False, created_in_half=True)

    def stack(self, job: Job) -> dict[str, Any]:
        return super().stack(job) | {"plugins": [], "precision": "bf16-true"}
