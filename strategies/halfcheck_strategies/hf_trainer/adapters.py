"""Hugging Face's Trainer, which owns the loop, under DDP and FSDP2."""

import importlib.util
import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import Trainer, TrainingArguments

from halfcheck import FactorValue, Job, Policy, Scenario, State, Strategy
from halfcheck_strategies.accelerate import startup as accelerate_startup
from halfcheck_strategies.accelerate.state import reported
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.fsdp.adapters import FSDP2_VALUES
from halfcheck_strategies.fsdp.state import fsdp2_state
from halfcheck_strategies.hf_trainer import scenarios, training
from halfcheck_strategies.hf_trainer.promises import counts_across_ranks

ARGUMENTS = TrainingArguments.__dataclass_fields__


class Ddp(Strategy):
    """The Trainer runs its own loop, over DDP."""

    offers_all = True
    cpu_shims: tuple[str, ...] = (accelerate_startup.FP16_SHIM,)
    practices: tuple[str, ...] = scaled.UNDER_DDP
    saves_safetensors = True

    @property
    def packages(self) -> tuple[str, ...]:  # type: ignore[override]
        if importlib.util.find_spec("peft"):
            return ("transformers", "accelerate", "peft")
        return ("transformers", "accelerate")

    def policy(self, precision: str) -> Policy:
        policy = Policy(scaler=scaled.scaler_policy(precision), features=scaled.FEATURES - {"clip_value", "scaler_off"})
        return offers.practices(self, policy, *self.practices)

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        """The Trainer promises the mean over targets to a model that takes their count."""
        policy = self.policy(precision)
        if not (scenario.model_loss and scenario.option("counts_targets", True)):
            return policy
        across_ranks = counts_across_ranks(offers.chosen(scenario))
        return replace(policy, objective="tokens" if across_ranks else "rank_tokens")

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, *scenarios.offered())

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scenarios.own_values(under_ddp=True))

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if scenario.option("loss") == "function" and "compute_loss_func" not in inspect.signature(Trainer).parameters:
            return "this release of the Trainer has no compute_loss_func"
        if self.saves_safetensors and scenario.save_after and scenario.workload in ("tied", "padded_tied"):
            return "the Trainer saves a plain module with safetensors, which rejects tied weights"
        unknown = [key for key in offers.chosen(scenario) if key not in ARGUMENTS]
        return f"this release of the Trainer has no {unknown[0]}" if unknown else None

    def warm_up(self, device: str) -> None:
        scaled.warm_up_torch()

    def make_trainer(self, job: Job) -> Any:
        accelerate_startup.name_the_cpu(job)
        trainer = training.make_trainer(job)
        accelerate_startup.give_scaler(trainer.accelerator, job)  # TrainingArguments has no settings for one
        return trainer

    def state(self, job: Job, trainer: Any) -> State:
        return State.of(job.parameters(trainer.model), trainer.optimizer, **reported(trainer.accelerator))

    def train(self, job: Job) -> None:
        # Older releases save NumPy's random state, which torch has since stopped loading. The checkpoint is our own.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        trainer = self.make_trainer(job)
        trainer.add_callback(training.RecordingCallback(job, lambda: self.state(job, trainer)))
        trainer.train(resume_from_checkpoint=job.resuming)


class Fsdp2(Ddp):
    """The Trainer runs its own loop, and has Accelerate shard the model with FSDP2."""

    cpu_shims = (accelerate_startup.FP16_SHIM, accelerate_startup.SHARDING_SHIM)
    practices = ("epochs", "shaped_optimizer", "other_ranks")

    def policy(self, precision: str) -> Policy:
        return replace(super().policy(precision), weights="half")

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *scenarios.own_values(under_ddp=False), *FSDP2_VALUES)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return accelerate_startup.fsdp2_refuses(scenario) or super().refuses(scenario, precision)

    def make_trainer(self, job: Job) -> Any:
        accelerate_startup.configure_fsdp2(job)
        return super().make_trainer(job)

    def state(self, job: Job, trainer: Any) -> State:
        return fsdp2_state(job.parameters(trainer.model), trainer.optimizer, **reported(trainer.accelerator))
