"""DeepSpeed's automatic tensor parallelism, with two ranks to a model and ZeRO over those pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from halfcheck import FactorValue, Job, Policy, Scenario, State
from halfcheck.suite.catalog.workloads import exact
from halfcheck_strategies.common import gathering, layers, offers
from halfcheck_strategies.deepspeed import scenarios
from halfcheck_strategies.deepspeed.adapters import DeepSpeed
from halfcheck_strategies.deepspeed.startup import VERSION
from halfcheck_strategies.deepspeed.state import read_state

RANKS = 2  # that share one model
MASTER = "master"
OVERLAP: dict[str, dict[str, Any]] = {"tp_overlap_comm": {"tensor_parallel.tp_overlap_comm": True}}
SETTINGS = OVERLAP | {"zero1": {"zero_optimization.stage": 1}}
LLAMA = Scenario(
    "autotp_llama",
    "a Llama of transformers, which DeepSpeed shares out by itself",
    offers.SGD,
    workload="hf_two_heads",
    steps=2,
    accumulation=2,
    model_loss=True,
)
LLAMAS = (
    LLAMA,
    replace(LLAMA, name="autotp_llama_clip", about="the same with clipping", clip_norm=2**-2),
    replace(LLAMA, name="autotp_llama_resume", about="the same across a checkpoint", save_after=1),
)


class AutoTp(DeepSpeed):
    """The engine replaces linear layers by shards of them, as the config's rules or the model's own plan say."""

    rank_multiple = RANKS

    def policy(self, precision: str) -> Policy:
        return offers.practices(self, self.engine_policy(precision), "epochs", "load_weights")

    def scenarios(self) -> Sequence[Scenario]:
        settings = offers.settings(SETTINGS if self.stage else OVERLAP, scenarios.UNDER)
        return offers.scenarios(self, *LLAMAS, *offers.schedulers(lag=1), *settings)

    def factor_values(self) -> Sequence[FactorValue]:
        own = offers.setting_values(SETTINGS if self.stage else OVERLAP, scenarios.UNDER)
        return offers.values(self, *scenarios.own_values(self.stage, has_muon=False), *own, *self.setting_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        if Version("0.18.6") > VERSION:
            return f"AutoTP from the config alone needs DeepSpeed 0.18.6, and this is {VERSION}"
        if Version("0.19.6") > VERSION and not scenario.model_loss:
            return f"the rules for the built-in models are written for DeepSpeed 0.19.6, and this is {VERSION}"
        if scenario.workload == "one_weight":
            return "a model of one weight would leave a rank with nothing to train"
        has_thin_layers = scenario.workload in (*exact.WORKLOADS, "slivers")
        if has_thin_layers and OVERLAP["tp_overlap_comm"].keys() & offers.chosen(scenario, scenarios.UNDER).keys():
            return "tp_overlap_comm cannot take a layer with fewer rows than ranks"
        if scenario.optimizer.kernel in ("fused", "own") and scenario.workload not in exact.WORKLOADS:
            return "a fused kernel rounds by an element's place in the rank's buffer, so copies part in their last bit"
        return layers.refuses_sharing(scenario)

    def config(self, job: Job) -> dict[str, Any]:
        section: dict[str, Any] = {"autotp_size": RANKS}
        if not job.scenario.model_loss:
            section["partition_config"] = {"use_default_specs": False, "layer_specs": list(_rules(job.model()))}
        return super().config(job) | {"tensor_parallel": section}

    def setup(self, job: Job) -> None:
        task: Any = job.model()
        self._shapes = {name: weight.shape for name, weight in task.model.named_parameters()}
        job.share_model(job.rank // RANKS, job.world_size // RANKS, self._whole)
        super().setup(job)
        if not any(getattr(weight, "tensor_model_parallel", False) for weight in self.engine.parameters()):
            raise RuntimeError("DeepSpeed has sharded no weight, so the case would say nothing about AutoTP")

    def model(self, job: Job, config: dict[str, Any]) -> nn.Module:
        return job.bare_model() if job.scenario.model_loss else _Spread(job.model())

    def forward(self, batch: Any) -> torch.Tensor:
        if self.job.scenario.model_loss:
            return self.engine(**self.job.keywords(batch)).loss
        others = self.job.to_half(batch)
        data = others.pop("data")
        self.engine.module.others = others
        return self.engine(*(data if isinstance(data, tuple) else [data]))

    def state(self) -> State:
        held = {name: weight for name, weight in self.parameters.items() if weight.numel()}  # the rest is not stepped
        replicas = self.engine.mpu.get_data_parallel_group()
        own = read_state(self.engine, held, not self.engine.was_step_applied(), replicas)
        of_rank = {name: gathering.on_cpu({MASTER: own.masters[name], **own.optimizer[name]}) for name in held}
        of_ranks = gathering.from_ranks(of_rank, self._group)
        masters, optimizer = {}, {}
        for name in self.parameters:
            shard, shards = of_rank.get(name), [each[name] for each in of_ranks if name in each]
            whole = {
                key: self._joined(name, value, [each[key] for each in shards])
                for key, value in (shard or shards[0]).items()
            }
            masters[name] = whole.pop(MASTER)
            optimizer[name] = whole
        return replace(own, masters=masters, optimizer=optimizer)

    @property
    def _group(self) -> Any:
        return self.engine.mpu.get_tensor_model_parallel_group()

    def _whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        own = weight.detach().cpu().clone()
        if not getattr(weight, "tensor_model_parallel", False):
            return own
        return self._joined(name, own, gathering.from_ranks(own, self._group))

    def _joined(self, name: str, own: Any, shards: list[Any]) -> Any:
        """Join the ranks' shards of a weight or of one of its moments. For a copy or a count, return this rank's."""
        if torch.is_tensor(own) and own.dim():
            for dim, size in enumerate(self._shapes[name]):
                if any(shard.shape[dim] != size for shard in shards):
                    return torch.cat(shards, dim)
        return own


class _Spread(nn.Module):
    """Takes only a batch's tensors as arguments, since the engine compares those between the ranks.

    It cannot look into a tuple, and to it a gain of NaN differs from itself.
    """

    others: dict[str, Any]

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.task = task

    def forward(self, *data: Any) -> torch.Tensor:
        return self.task(self.others | {"data": data if len(data) > 1 else data[0]})


def _rules(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Yield a rule for each linear layer: column and row in an MLP, and elsewhere a column that is gathered."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    kinds: dict[nn.Module, dict[str, Any]] = {}
    for name, module in model.named_modules():
        if layers.is_mlp(module):
            first, _, last = module.children()
            kinds |= {first: {"partition_type": "column"}, last: {"partition_type": "row"}}
        elif isinstance(module, nn.Linear) and module.weight not in embeddings:
            kind = kinds.get(module, {"partition_type": "column", "gather_output": True})
            yield {"patterns": [".*" + re.escape(f"{name}.weight") + "$"], **kind}


zero0 = AutoTp(0)
zero2 = AutoTp(2)
