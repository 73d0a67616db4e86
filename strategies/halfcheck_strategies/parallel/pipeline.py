"""PyTorch's pipelining under autocast, with two ranks to a pipeline and DDP over the pipelines."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck_strategies.common import gathering, layers, offers
from halfcheck_strategies.common.scaled import Scaled, ddp_settings, ddp_values
from halfcheck_strategies.fsdp.adapters import sharded_scaler

RANKS = 2  # in one pipeline
# The stages of each rank, by the name of the schedule's class.
STAGES = {
    "Schedule1F1B": ([0], [1]),
    "ScheduleGPipe": ([0], [1]),
    "ScheduleInterleaved1F1B": ([0, 2], [1, 3]),
    "ScheduleLoopedBFS": ([0, 2], [1, 3]),
    "ScheduleInterleavedZeroBubble": ([0, 2], [1, 3]),
    "ScheduleZBVZeroBubble": ([0, 3], [1, 2]),
    "ScheduleDualPipeV": ([0, 3], [1, 2]),
}
DEFAULT_SCHEDULE = "Schedule1F1B"
ZERO_BUBBLE = ("ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble", "ScheduleDualPipeV")


class Pipelining(Scaled):
    """A schedule runs the micro-batches through the stages. The stages agree on overflows by a ShardedGradScaler."""

    rank_multiple = RANKS

    def policy(self, precision: str) -> Policy:
        policy = offers.practices(self, super().policy(precision), "load_weights", "shaped_optimizer", "zero_bubble")
        return layers.for_stages(policy)

    def scenarios(self) -> Sequence[Scenario]:
        names = [name for name in STAGES if name != DEFAULT_SCHEDULE and hasattr(pipelining, name)]
        return offers.scenarios(self, *map(_with_schedule, names))

    def factor_values(self) -> Sequence[FactorValue]:
        """The other schedules need four stages, for which most of the models have too few layers."""
        return offers.values(self, *offers.setting_values({"gpipe": {"schedule": "ScheduleGPipe"}}), *ddp_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if torch.__version__ < "2.11" and not torch.cuda.device_count():
            return "on a CPU, pipelining needs torch 2.11; earlier stages greet each other in sizes that gloo rejects"
        if scenario.workload in ("tied", "padded_tied"):
            return "torch's pipelining does not tie weights across stages"
        return layers.refuses_stages(scenario)

    def wrap(self, job: Job) -> nn.Module:
        self.mesh = init_device_mesh(job.device.type, (job.world_size // RANKS, RANKS), mesh_dim_names=("data", "pipe"))
        replicas = self.mesh["data"]
        job.share_model(replicas.get_local_rank(), replicas.size())
        task: Any = job.model()
        of_rank = STAGES[_schedule_name(job.scenario)]
        modules = _cut(job, layers.of(task.model), count=sum(map(len, of_rank)))
        # Without examples, a stage learns its shapes from a pass of its own, which DDP does not survive.
        examples = _examples(job, modules) if replicas.size() > 1 else [{} for _ in modules]
        self.stages = []
        for index in of_rank[self.mesh["pipe"].get_local_rank()]:
            module = modules[index]
            if replicas.size() > 1:
                module = DistributedDataParallel(module, process_group=replicas.get_group(), **ddp_settings(job))
            stage = pipelining.PipelineStage(
                module, index, len(modules), job.device, group=self._pipe, **examples[index]
            )
            self.stages.append(stage)
        return nn.ModuleList(stage.submod for stage in self.stages)

    def make_scaler(self, job: Job) -> torch.amp.GradScaler:
        return sharded_scaler(job)

    def setup(self, job: Job) -> None:
        self.model = self.wrap(job)
        own = set(self.model.parameters())
        self.parameters = {name: weight for name, weight in job.parameters(job.model()).items() if weight in own}
        self.optimizer = job.optimizer(self.parameters)
        self.scheduler = job.scheduler(self.optimizer)
        self.scaler = self.make_scaler(job)
        # A scaler sets itself up on the first loss that it scales, and only the last stage has one.
        self.scaler.scale(torch.zeros((), device=job.device))
        self.norm = None
        stages = self.stages if len(self.stages) > 1 else self.stages[0]
        schedule = getattr(pipelining, _schedule_name(job.scenario))
        self.schedule = schedule(stages, n_microbatches=job.scenario.accumulation, loss_fn=self._loss)

    def backward(self, batches: list[Any]) -> None:
        """Have the schedule run the forward and the backward passes."""
        self._batches = batches
        inputs = [torch.cat([layers.input_of(batch) for batch in batches])]
        is_first = any(stage.is_first for stage in self.stages)
        is_last = any(stage.is_last for stage in self.stages)
        # A target has to be a tensor. So each micro-batch's is its position, by which `_loss` finds all of it.
        positions = torch.arange(len(batches))
        self.schedule.step(*(inputs if is_first else ()), target=positions if is_last else None)

    def clip_norm(self, limit: float) -> torch.Tensor:
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        squares = nn.utils.get_total_norm(gradients).to(self.job.device).square()
        dist.all_reduce(squares, group=self._pipe)
        nn.utils.clip_grads_with_norm_(self.parameters.values(), limit, squares.sqrt())
        return squares.sqrt()

    def state(self) -> State:
        return gathering.with_other_stages(State.of(self.parameters, self.optimizer, **self.reported()), self._pipe)

    def parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}

    def save(self, folder: Path) -> None:
        self.write(self._own_file(folder), is_writer=self.mesh["data"].get_local_rank() == 0)

    def load(self, folder: Path) -> None:
        self.read(self._own_file(folder))

    @property
    def _pipe(self) -> dist.ProcessGroup:
        return self.mesh["pipe"].get_group()

    def _own_file(self, folder: Path) -> Path:
        return folder / f"stage{self.mesh['pipe'].get_local_rank()}.pt"

    def _loss(self, output: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.scaler.scale(self.job.loss_of(output, self._batches[int(position)]))


class _Stage(nn.Module):
    """The layers of one stage. A schedule runs the backward passes too, so it cannot be under autocast as a whole."""

    def __init__(self, job: Job, *chain: nn.Module) -> None:
        super().__init__()
        self.job = job
        self.chain = nn.Sequential(*chain)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.job.device.type, self.job.dtype):
            return self.chain(x)


def _with_schedule(name: str) -> Scenario:
    """Return a scenario for another schedule, on a model with layers enough for four stages."""
    (scenario,) = offers.settings({name.removeprefix("Schedule").lower(): {"schedule": name}})
    needs = ("zero_bubble",) if name in ZERO_BUBBLE else ()
    return replace(scenario, workload="transformer", optimizer=offers.SGD, needs=needs)


def _cut(job: Job, chain: list[nn.Module], count: int) -> list[nn.Module]:
    ends = [index * len(chain) // count for index in range(count + 1)]
    return [_Stage(job, *chain[start:end]) for start, end in pairwise(ends)]


def _examples(job: Job, modules: list[nn.Module]) -> list[dict[str, Any]]:
    """Return an input and an output for each stage, as keyword arguments for it."""
    examples = []
    given = layers.input_of(job.evaluation_batch())
    for module in modules:
        made = module(given).detach().requires_grad_()
        examples.append({"input_args": given, "output_args": made})
        given = made
    return examples


def _schedule_name(scenario: Scenario) -> str:
    return offers.chosen(scenario).get("schedule", DEFAULT_SCHEDULE)
