"""Builds Hugging Face's Trainer for a job. Its loss and accumulation stay as they are, unless the scenario says."""

import tempfile
from collections.abc import Callable
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from halfcheck import Job, State
from halfcheck_strategies.common import offers

# Every row of the two data sets is one of these words.
TRAINING = "training"
EVALUATION = "evaluation"


class OwnModel(nn.Module):
    """Wraps a model that is not one of transformers', so that it returns its mean loss as the Trainer expects."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.task(batch)}


class RecordingCallback(TrainerCallback):
    """Records the state before training and after each step."""

    def __init__(self, job: Job, state: Callable[[], State]) -> None:
        self._job = job
        self._state = state

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._job.record(self._state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._job.record(self._state)
        control.should_save = self._job.should_save


class WithOptimizer(Trainer):
    """Uses the job's optimizer and scheduler, in the one documented way that also holds under DeepSpeed and FSDP."""

    job: Job
    optimizer: Any
    lr_scheduler: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and not self.job.scenario.option("own_optimizer"):
            self.optimizer = self.job.optimizer(self.job.parameters(self.model))
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and not self.job.scenario.option("scheduler"):
            self.lr_scheduler = self.job.scheduler(optimizer or self.optimizer)
        return super().create_scheduler(num_training_steps, optimizer)


class WithOwnLoss(WithOptimizer):
    """Overrides `compute_loss` as many users do: it returns a mean, and ignores the count of targets."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def make_trainer(job: Job, **more: Any) -> Any:
    """Return a Trainer for the job. `more` is added to its TrainingArguments."""
    scenario = job.scenario
    arguments = TrainingArguments(**(_arguments(job) | more))
    model: Any = job.bare_model() if scenario.model_loss else OwnModel(job.model())
    if (reentrant := scenario.option("reentrant")) is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if hasattr(model, "peft_config"):  # as PEFT's documentation asks
            model.enable_input_require_grads()
    trainer_class = WithOwnLoss if scenario.option("loss") == "subclass" else WithOptimizer
    loss_arguments = {"compute_loss_func": _summed_loss} if scenario.option("loss") == "function" else {}
    batches_per_epoch = scenario.epoch or scenario.steps * scenario.accumulation
    trainer = trainer_class(
        model=model,
        args=arguments,
        data_collator=_collator(job),
        train_dataset=[TRAINING] * batches_per_epoch * job.world_size,
        eval_dataset=[EVALUATION] * job.world_size,
        **loss_arguments,
    )
    trainer.job = job
    return trainer


def _arguments(job: Job) -> dict[str, Any]:
    scenario = job.scenario
    settings = offers.chosen(scenario)
    if "accelerator_config" in settings:
        settings["accelerator_config"] = {"gradient_accumulation_kwargs": {settings["accelerator_config"]: True}}
    if scenario.option("own_optimizer"):
        decay = dict(scenario.optimizer.groups[0].settings)["weight_decay"]
        settings |= {"optim": "adamw_torch", "learning_rate": scenario.optimizer.lr, "weight_decay": decay}
    if kind := scenario.option("scheduler"):
        settings["lr_scheduler_type"] = "linear" if kind == "decay" else "constant_with_warmup"
        settings["warmup_steps"] = offers.WARMUP_STEPS
    if "evaluation" in scenario.needs:
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "prediction_loss_only": True, "label_names": ["labels"]}
    if scenario.bucket:
        settings["ddp_bucket_cap_mb"] = scenario.bucket * 4 / 2**20
    return {
        "output_dir": str(job.checkpoint if scenario.save_after else Path(tempfile.gettempdir(), "trainer")),
        "use_cpu": job.device.type == "cpu",
        job.precision: True,
        "max_steps": scenario.steps,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": scenario.accumulation,
        "max_grad_norm": scenario.clip_norm or 0.0,
        "lr_scheduler_type": "constant",
        "ddp_find_unused_parameters": scenario.unused_parameters,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | settings


def _collator(job: Job) -> Callable[[list[str]], dict[str, Any]]:
    """Return a collator that ignores the rows, which are all alike, and gives this rank's next micro-batch."""
    batches = cycle(chain.from_iterable(job.steps()))

    def collate(rows: list[str]) -> dict[str, Any]:
        batch = next(batches) if rows[0] == TRAINING else job.evaluation_batch()
        # Most data sets have labels, and some releases divide the loss by whether there are any.
        return job.keywords(batch) if job.scenario.model_loss else {"batch": batch, "labels": torch.zeros(1, 1)}

    return collate


def _summed_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
    logits = outputs.logits[:, :-1].flatten(0, 1).float()
    targets = labels[:, 1:].flatten()
    if num_items_in_batch is None:  # as in the evaluation of earlier releases
        return F.cross_entropy(logits, targets)
    return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch
