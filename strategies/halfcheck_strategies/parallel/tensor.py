"""PyTorch's tensor and sequence parallelism, alone under autocast, and within FSDP2."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from halfcheck import Job, Policy, Scenario, State
from halfcheck.spec.scenario import Event
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.scaled import Scaled
from halfcheck_strategies.fsdp.adapters import Fsdp, Fsdp2, fsdp2_refuses
from halfcheck_strategies.fsdp.state import fsdp2_state
from halfcheck_strategies.parallel import plan

COPIES_FIRST = Scenario(
    "one_element_after_copies",
    "one element overflows in one rank's shard, in a model whose first layer every rank holds whole",
    offers.SGD,
    steps=2,
    events=(Event(2, "element", column=-1),),
    options=(("copies_first", True),),
)


class TensorParallel(Fsdp):
    """All ranks share one model, whose forward pass runs under autocast.

    It uses no FSDP. But its weights are DTensors as FSDP2's are, so it clips, saves and gathers them in the same way.
    """

    def policy(self, precision: str) -> Policy:
        policy = Scaled.policy(self, precision)
        return offers.practices(self, policy, "epochs", "load_weights", "export", "other_ranks", "shaped_optimizer")

    def scenarios(self) -> Sequence[Scenario]:
        return offers.scenarios(self, COPIES_FIRST)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return plan.refuses(scenario) or fsdp2_refuses(scenario)

    def wrap(self, job: Job) -> nn.Module:
        job.share_model(replica=0, replicas=1)
        model: Any = job.model()
        plan.apply(
            model.model, init_device_mesh(job.device.type, (job.world_size,)), job.scenario.option("copies_first")
        )
        return model

    def forward(self, batch: Any) -> torch.Tensor:
        with torch.autocast(self.job.device.type, self.job.dtype):
            return self.model(batch)

    def state(self) -> State:
        return fsdp2_state(self.parameters, self.optimizer, **self.reported())


class Fsdp2TensorParallel(Fsdp2):
    """Each pair of ranks shares a model, and FSDP2 shards each rank's part over the pairs."""

    same_as = "fsdp2"
    rank_multiple = 2

    def policy(self, precision: str) -> Policy:
        policy = super().policy(precision)
        return replace(policy, features=policy.features - {"other_ranks"})  # half of the ranks may be an odd number

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if scenario.optimizer.kind == "muon":
            return "DTensor cannot add Muon's update in place to a weight with fewer rows than shards"
        return plan.refuses(scenario) or super().refuses(scenario, precision)

    def wrap(self, job: Job) -> nn.Module:
        mesh = init_device_mesh(job.device.type, (job.world_size // 2, 2), mesh_dim_names=("data", "tensor"))
        job.share_model(mesh["data"].get_local_rank(), mesh["data"].size())
        model: Any = job.model()
        plan.apply(model.model, mesh["tensor"])
        return self.shard(job, mesh["data"])
