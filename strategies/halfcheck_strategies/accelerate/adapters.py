"""Hugging Face Accelerate over DDP and over FSDP2."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, GradScalerKwargs
from torch.utils.data import DataLoader

from halfcheck import FactorValue, Job, Policy, Scenario, State, StepStrategy
from halfcheck_strategies.accelerate import startup
from halfcheck_strategies.accelerate.state import reported
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.fsdp.adapters import FSDP2_VALUES
from halfcheck_strategies.fsdp.state import fsdp2_state

BY_HAND = Scenario(
    "accumulate_by_hand",
    "several backward calls for one step, without `accumulate`",
    offers.SGD,
    steps=2,
    accumulation=3,
    options=(("calling", "accumulate_by_hand"),),
)
SETTINGS = {"sync_each_batch": {"sync_each_batch": True}, "no_dataloader_sync": {"sync_with_dataloader": False}}


def own_values() -> list[FactorValue]:
    """Return Accelerate's settings as values of factors. Without the loader's signal, a window would span epochs."""
    each_batch, no_loader = offers.setting_values(SETTINGS)
    return [each_batch, offers.unless(no_loader, lambda scenario: scenario.epoch is not None)]


class Accelerate(StepStrategy):
    """Accelerate runs its documented loop with `accumulate`, over DDP."""

    packages: tuple[str, ...] = ("accelerate",)
    cpu_shims: tuple[str, ...] = (startup.FP16_SHIM,)
    practices: tuple[str, ...] = (*scaled.UNDER_DDP, "two_optimizers")
    later_optimizers: Sequence[Any] = ()
    loader_turns: Iterator[Any] = repeat(None)  # one item is taken for each micro-batch

    def policy(self, precision: str) -> Policy:
        scaler = scaled.scaler_policy(precision)
        policy = Policy(scaler=scaler, scheduler_per_rank=True, short_window="full", features=scaled.FEATURES)
        return offers.practices(self, policy, *self.practices)

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, BY_HAND, *offers.settings(SETTINGS))

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, offers.calling("accumulate_by_hand"), *own_values(), *scaled.ddp_values())

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def make_accelerator(self, job: Job, **arguments: Any) -> Any:
        handlers = [
            GradScalerKwargs(**scaled.scaler_settings(job)),
            DistributedDataParallelKwargs(**scaled.ddp_settings(job)),
        ]
        on_cpu = job.device.type == "cpu"
        arguments = {"cpu": on_cpu, "kwargs_handlers": handlers} | arguments
        accelerator = accelerate.Accelerator(**arguments)
        if on_cpu:
            startup.give_scaler(accelerator, job)
        return accelerator

    def setup(self, job: Job) -> None:
        scenario = job.scenario
        steps = 1 if scenario.option("calling") else scenario.accumulation
        accumulation = GradientAccumulationPlugin(num_steps=steps, **offers.chosen(scenario))
        self.accelerator = self.make_accelerator(
            job, mixed_precision=job.precision, gradient_accumulation_plugin=accumulation
        )
        model = job.model()
        self.inner, *later = job.optimizers(job.parameters(model))
        prepared = self.accelerator.prepare(model, self.inner, job.scheduler(self.inner), *later)
        self.model, self.optimizer, self.scheduler, *self.later_optimizers = prepared
        self.parameters = job.parameters(self.model)
        self.norm: float | None = None
        if scenario.epoch:  # Accelerate learns of an epoch's end from the loader that it has prepared
            rows: Any = range(scenario.epoch * job.world_size)
            self.loader_turns = chain.from_iterable(repeat(self.accelerator.prepare_data_loader(DataLoader(rows))))

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model(batch)

    def step(self, batches: list[Any]) -> None:
        accelerator = self.accelerator
        if self.job.scenario.option("calling"):
            for batch in batches:
                accelerator.backward(self.forward(batch) / self.job.scenario.accumulation)
            self.update()
            return
        for batch, _ in zip(batches, self.loader_turns, strict=False):
            with accelerator.accumulate(self.model):
                accelerator.backward(self.forward(batch))
                self.update()

    def update(self) -> None:
        """Clip and step. Inside `accumulate`, Accelerate passes over the step until the last micro-batch."""
        accelerator = self.accelerator
        scenario = self.job.scenario
        if accelerator.sync_gradients and scenario.clip_norm is not None:
            self.norm = accelerator.clip_grad_norm_(self.model.parameters(), scenario.clip_norm)
        if accelerator.sync_gradients and scenario.clip_value is not None:
            accelerator.clip_grad_value_(self.model.parameters(), scenario.clip_value)
        for optimizer in (self.optimizer, *self.later_optimizers):
            optimizer.step()
            optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def evaluate(self, batch: Any) -> None:
        with scaled.evaluating(self.model):
            self.forward(batch)

    def state(self) -> State:
        optimizers = [self.inner, *self.later_optimizers]
        return State.of(self.parameters, optimizers, grad_norm=self.norm, **reported(self.accelerator))

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))


class Fsdp2(Accelerate):
    """Accelerate runs the same loop, and shards the model with FSDP2."""

    offers_all = True
    cpu_shims = (startup.FP16_SHIM, startup.SHARDING_SHIM)
    practices = ("epochs", "shaped_optimizer", "other_ranks")

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), weights="half")

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, offers.calling("accumulate_by_hand"), *own_values(), *FSDP2_VALUES)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return startup.fsdp2_refuses(scenario)

    def make_accelerator(self, job: Job, **arguments: Any) -> Any:
        startup.configure_fsdp2(job)
        return super().make_accelerator(job, cpu=False, **arguments)

    def state(self) -> State:
        return fsdp2_state(self.parameters, self.inner, grad_norm=self.norm, **reported(self.accelerator))
