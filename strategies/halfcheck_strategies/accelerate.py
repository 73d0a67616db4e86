"""Hugging Face Accelerate over DDP."""

from pathlib import Path
from typing import Any

import accelerate
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs

from halfcheck import Job, Policy, State, StepStrategy
from halfcheck_strategies import scaled


class Accelerate(StepStrategy):
    packages = ("accelerate",)
    cpu_shims = ("Accelerate is given autocast and a GradScaler, without which its fp16 is fp32 on a CPU",)

    def policy(self, precision: str) -> Policy:
        return Policy(scaler=scaled.scaler_policy(precision), scheduler_per_rank=True, features=scaled.FEATURES)

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def setup(self, job: Job) -> None:
        on_cpu = job.device.type == "cpu"
        self.accelerator = accelerate.Accelerator(
            cpu=on_cpu,
            mixed_precision=job.precision,
            gradient_accumulation_steps=job.scenario.accumulation,
            kwargs_handlers=[
                GradScalerKwargs(**scaled.scaler_settings(job)),
                DistributedDataParallelKwargs(**scaled.ddp_settings(job)),
            ],
        )
        if on_cpu and job.precision == "fp16":
            self.accelerator.native_amp = True
            self.accelerator.scaler = scaled.grad_scaler(job)
        model = job.model()
        self.parameters = job.parameters(model)
        self.inner = job.optimizer(self.parameters)
        prepared = self.accelerator.prepare(model, self.inner, job.scheduler(self.inner))
        self.model, self.optimizer, self.scheduler = prepared
        self.norm: float | None = None

    def step(self, batches: list[Any]) -> None:
        accelerator, scenario = self.accelerator, self.job.scenario
        for batch in batches:
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(batch))
                if accelerator.sync_gradients and scenario.clip_norm is not None:
                    self.norm = float(accelerator.clip_grad_norm_(self.model.parameters(), scenario.clip_norm))
                if accelerator.sync_gradients and scenario.clip_value is not None:
                    accelerator.clip_grad_value_(self.model.parameters(), scenario.clip_value)
                self.optimizer.step()
                if self.scheduler:
                    self.scheduler.step()
                self.optimizer.zero_grad()

    def state(self) -> State:
        scaler, skipped = self.accelerator.scaler, self.accelerator.optimizer_step_was_skipped
        scale = scaler.get_scale() if scaler else None
        return State.of(self.parameters, self.inner, scale=scale, skipped=skipped, grad_norm=self.norm)

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))
