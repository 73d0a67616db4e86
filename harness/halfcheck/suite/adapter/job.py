"""The job that a strategy is given on each rank, which says what to train and takes its reports."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfcheck.errors import BadInput
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Optim
from halfcheck.suite.adapter import optimizers
from halfcheck.suite.adapter.batches import unpack
from halfcheck.suite.adapter.task import EXTRAS, Task, Workload, own_name
from halfcheck.suite.recording import records
from halfcheck.suite.recording.observer import MakeWhole, Observer
from halfcheck.suite.recording.state import State
from halfcheck.tape import randomness
from halfcheck.torch_internals import tree_map_only


class Job:
    checkpoint = Path("checkpoint")
    """The folder for the framework's checkpoint. Ranks need not share a disk: the harness carries the files."""

    def __init__(
        self,
        case: Case,
        rank: int,
        device: torch.device,
        send: Callable[[Any], None],
        resuming: bool,
        task: Task,
        data: Callable[[int, int], list[Any]],
        construct: Callable[[], Workload],
    ) -> None:
        """Only the harness makes jobs. `data(step, rank)` gives micro-batches, and `construct()` a new model."""
        self.scenario = case.scenario
        self.precision = case.precision
        self.dtype = case.dtype
        self.rank = rank
        self.world_size = case.ranks
        self.device = device
        self.resuming = resuming
        self._send = send
        self._task = task
        self._trained = task  # until `create_model` makes another
        self._data = data
        self._construct = construct
        self._observer = Observer(task, task.model)
        self._has_fp8 = case.policy.fp8_multiple is not None
        self._first = (case.scenario.save_after or 0) if resuming else 0
        self._step = self._first - 1
        self._data_ranks = range(rank, rank + 1)
        self._replica: int | None = None
        self._pipeline_losses: dict[int, torch.Tensor] = {}

    def model(self) -> nn.Module:
        """Return the model on this rank's device. `model(batch)` returns the loss."""
        return self._task.to(self.device)

    def bare_model(self) -> nn.Module:
        """Return the workload's own model, where `scenario.model_loss` is set. Call it with `**keywords(batch)`."""
        model = self._task.bare_model()
        self._observer.watch_passes(model)
        return model.to(self.device)

    def keywords(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**unpack(batch["data"]), EXTRAS: {"gain": batch["gain"], "seed": batch["seed"]}}

    def side_loss(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return the term that the model leaves out in a scenario that needs `side_loss`. Call it after the model."""
        term = self._trained.side_loss(batch)
        self._observer.add_to_loss(term)
        return term

    def share_model(self, replica: int, replicas: int, whole: MakeWhole | None = None) -> None:
        """Say that this rank and others hold one model between them, which is this one of so many replicas.

        Each of them then gets the micro-batches of all, and `scenario` counts those. `whole(name, shard)` returns
        a whole weight, where layers are handed shards that are not DTensors.
        """
        if not 0 <= replica < replicas or self.world_size % replicas:
            raise BadInput(
                f"share_model got replica {replica} of {replicas}: count the replicas from 0, and give a number of "
                f"them that divides the {self.world_size} ranks"
            )
        size = self.world_size // replicas
        self._data_ranks = range(replica * size, (replica + 1) * size)
        self._replica = replica
        scenario = self.scenario
        epoch = scenario.epoch and scenario.epoch * size
        self.scenario = replace(scenario, accumulation=scenario.accumulation * size, epoch=epoch)
        if whole:
            self._observer.make_whole = whole

    def loss_of(self, output: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
        """Return the loss for what the last stage of a pipeline has made of this micro-batch."""
        loss = self._task.loss_of_output(output, batch)
        # A pipeline may try a micro-batch once before, to learn its shapes. The last loss is the one that counts.
        self._pipeline_losses[id(batch)] = loss.detach()
        return loss

    def create_model(self) -> nn.Module:
        """Construct the model anew, inside a framework's init context. Follow with `load_weights`."""
        task = self._trained = Task(self._construct(), self._task.from_user)
        self._observer = Observer(task, task.model, created=True)
        return task

    def load_weights(self, model: nn.Module) -> None:
        model.load_state_dict(self._task.state_dict())

    def parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """Return the trainable parameters under the workload's own names, however the model is wrapped."""
        return {own_name(name): value for name, value in model.named_parameters() if value.requires_grad}

    def optimizer(self, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        return self._optimizer(self.scenario.optimizer, parameters)

    def optimizers(self, parameters: dict[str, torch.Tensor]) -> list[torch.optim.Optimizer]:
        """Return one optimizer for each parameter group in a scenario that needs `two_optimizers`, or else one."""
        if "two_optimizers" not in self.scenario.needs:
            return [self.optimizer(parameters)]
        groups = self.scenario.optimizer.split(parameters)
        return [self._optimizer(settings, {name: parameters[name] for name in names}) for settings, names in groups]

    def _optimizer(self, settings: Optim, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        optimizer = optimizers.build(settings, parameters, self._task.user_optimizer)
        if settings.kind not in optimizers.STATE_SHOWS_GRADIENT:
            optimizers.keep_received(optimizer)
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler | None:
        if not self.scenario.schedule:
            return None
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: self.scenario.lr_factor(at))

    def steps(self) -> Iterator[list[Any]]:
        """Yield this rank's micro-batches for each step still to take: on its device, with floats in fp32."""
        randomness.keep_draws_when_compiling()
        for step in range(self._first + 1, self.scenario.steps + 1):
            yield self._batches(step)

    def evaluation_batch(self) -> Any:
        """Return a micro-batch to evaluate on after each step, in a scenario that needs `evaluation`."""
        return self._batches(1)[0]

    def _batches(self, step: int) -> list[Any]:
        turns = zip(*(self._data(step, rank) for rank in self._data_ranks), strict=True)
        batches = [batch for turn in turns for batch in turn]
        batches = tree_map_only(torch.Tensor, lambda x: x.to(self.device, copy=True), batches)
        if "side_loss" in self.scenario.needs:
            return [each | {"without_side": True} for each in batches]
        return batches

    def to_half(self, batch: Any) -> Any:
        """Return the batch with its floats cast, for frameworks that leave this to the user."""
        return tree_map_only(torch.Tensor, lambda x: x.to(self.dtype) if x.is_floating_point() else x, batch)

    def record(self, state: Callable[[], State]) -> None:
        """Report the start or a finished step. `state` is called unless only the loss is wanted."""
        self._step += 1
        if self._step == self._first:  # the strategy has finished setting up the model
            self._observer.follow_replaced_layers()
            if self._has_fp8:
                self._observer.watch_fp8()
        self._send(records.Reached(self._step))
        for loss in self._pipeline_losses.values():
            self._observer.end_pass(loss)
        self._pipeline_losses.clear()
        free_after = self.scenario.free_after
        free = free_after is not None and self._step > free_after
        observed = self._observer.take(keep_watching=free_after is None or self._step < free_after)
        observed.replica = self._replica
        found = None if free else state()
        if found and found.exported:
            found = replace(found, exported={own_name(name): value for name, value in found.exported.items()})
        records.send(self._send, self._step, self.rank, found, observed, self._observer.buffers())

    @property
    def should_export(self) -> bool:
        """Whether the state that is being recorded needs `State.exported`."""
        return self.resuming and self._step == self._first and self.scenario.load == "export"

    @property
    def should_save(self) -> bool:
        """Whether to write the checkpoint after the step just recorded."""
        return not self.resuming and self._step == self.scenario.save_after
