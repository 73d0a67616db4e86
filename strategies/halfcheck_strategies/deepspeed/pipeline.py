"""DeepSpeed's pipeline engine, with two stages and data parallelism over the pipelines."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck.suite.catalog.workloads import language
from halfcheck_strategies.common import gathering, layers, offers
from halfcheck_strategies.deepspeed import scenarios, startup
from halfcheck_strategies.deepspeed.adapters import DeepSpeed
from halfcheck_strategies.deepspeed.startup import deepspeed
from halfcheck_strategies.deepspeed.state import read_state

STAGES = 2
RECOMPUTE: dict[str, dict[str, Any]] = {"recompute": {"pipeline.activation_checkpoint_interval": 1}}
SETTINGS = RECOMPUTE | {"grad_accum_dtype": {"data_types.grad_accum_dtype": "fp32"}}
TIED_CLIPPED = Scenario(
    "tied_weights_clipped",
    "a weight that both stages hold counts once in the norm",
    offers.SGD,
    workload="tied",
    steps=2,
    clip_norm=2**-3,
)


class Pipeline(DeepSpeed):
    """The engine runs a whole step in `train_batch`. It takes no higher stage of ZeRO than 1."""

    rank_multiple = STAGES

    def policy(self, precision: str) -> Policy:
        return layers.for_stages(offers.practices(self, self.engine_policy(precision), "load_weights"))

    def scenarios(self) -> Sequence[Scenario]:
        settings = offers.settings(SETTINGS if self.stage else RECOMPUTE, scenarios.UNDER)
        return offers.scenarios(self, TIED_CLIPPED, *offers.schedulers(lag=1), *settings)

    def factor_values(self) -> Sequence[FactorValue]:
        own = offers.setting_values(SETTINGS if self.stage else RECOMPUTE, scenarios.UNDER)
        return offers.values(self, offers.own_schedule(lag=1), *own, *self.setting_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        recomputes = RECOMPUTE["recompute"].keys() & offers.chosen(scenario, scenarios.UNDER).keys()
        if recomputes and scenario.workload in language.WORKLOADS:
            return "DeepSpeed's reentrant checkpointing cannot begin with an embedding, whose input has no gradient"
        return layers.refuses_stages(scenario)

    def setup(self, job: Job) -> None:
        startup.start(job)
        task: Any = job.model()
        specs = _specs(layers.of(task.model))
        module = deepspeed.pipe.PipelineModule(specs, STAGES, loss_fn=self._loss, partition_method="uniform")
        self.grid = module.mpu()
        job.share_model(self.grid.get_data_parallel_rank(), self.grid.get_data_parallel_world_size())
        own = set(module.parameters())
        self.parameters = {name: weight for name, weight in job.parameters(task).items() if weight in own}
        self.engine = self.initialize(job, module, scenarios.with_own(job.scenario, self.config(job)))

    def step(self, batches: list[Any]) -> None:
        self._batches = self.job.to_half(batches)
        # The engine hands the last stage each position as it would a label.
        pairs = ((layers.input_of(batch), torch.tensor(position)) for position, batch in enumerate(self._batches))
        self.engine.train_batch(pairs)

    def state(self) -> State:
        replicas = self.grid.get_data_parallel_group()
        own = read_state(self.engine, self.parameters, not self.engine.was_step_applied(), replicas)
        return gathering.with_other_stages(own, self.grid.get_pipe_parallel_group())

    def _loss(self, output: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.job.loss_of(output, self._batches[int(position)])


class _Tied(nn.Module):
    """A layer whose one weight another layer has too. DeepSpeed builds such a layer itself, and looks for `weight`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        (self.weight,) = layer.parameters()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)


def _specs(chain: list[nn.Module]) -> list[Any]:
    uses = Counter(weight for layer in chain for weight in layer.parameters())
    specs = []
    for layer in chain:
        is_tied = any(uses[weight] > 1 for weight in layer.parameters())
        specs.append(deepspeed.pipe.TiedLayerSpec("tied", _Tied, layer) if is_tied else layer)
    return specs


zero0 = Pipeline(0)
zero1 = Pipeline(1)
