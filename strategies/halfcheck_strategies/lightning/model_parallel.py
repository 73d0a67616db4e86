"""Lightning's Trainer over its ModelParallelStrategy, with tensor parallelism and FSDP2."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from halfcheck import FactorValue, Job, Scenario, State
from halfcheck_strategies.common import offers
from halfcheck_strategies.fabric import startup as fabric_startup
from halfcheck_strategies.fsdp import units as fsdp_units
from halfcheck_strategies.fsdp.adapters import FSDP2_VALUES, fsdp2_refuses
from halfcheck_strategies.fsdp.state import fsdp2_state
from halfcheck_strategies.lightning import adapters
from halfcheck_strategies.parallel import plan

RANKS = 2  # that share one model


class Module(adapters.Module):
    """Shares out the model on the strategy's mesh, in the hook that Lightning has for that."""

    def configure_model(self) -> None:
        super().configure_model()
        mesh: Any = self.device_mesh
        plan.apply(self.task.to(self.job.device).model, mesh["tensor_parallel"])
        if mesh["data_parallel"].size() > 1:
            for module in [*fsdp_units.units(self.job), self.task]:
                fully_shard(module, mesh=mesh["data_parallel"], **offers.chosen(self.job.scenario, "fsdp"))


class ModelParallel(adapters.Amp):
    """Each pair of ranks shares a model under autocast, and FSDP2 shards each rank's part over the pairs."""

    precisions = ("bf16",)  # the strategy rejects 16-mixed
    cpu_shims = ()
    rank_multiple = RANKS
    module = Module
    practices = ("epochs",)

    def factor_values(self) -> Sequence[FactorValue]:
        return offers.values(self, *FSDP2_VALUES)

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        return plan.refuses(scenario) or fsdp2_refuses(scenario)

    def stack(self, job: Job) -> dict[str, Any]:
        launched = fabric_startup.launched()
        strategy = ModelParallelStrategy(
            data_parallel_size=job.world_size // RANKS,
            tensor_parallel_size=RANKS,
            process_group_backend=launched["process_group_backend"],
        )
        plugins = [launched["cluster_environment"]]
        return {"accelerator": job.device.type, "strategy": strategy, "precision": "bf16-mixed", "plugins": plugins}

    def state(self, job: Job, trainer: Trainer) -> State:
        return fsdp2_state(job.parameters(trainer.lightning_module), trainer.optimizers[0])

    def train(self, job: Job) -> None:
        job.share_model(job.rank // RANKS, job.world_size // RANKS)
        super().train(job)
