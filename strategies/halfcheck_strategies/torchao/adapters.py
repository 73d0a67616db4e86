"""torchao's float8 training with its default recipe, which has one scale for each tensor, under autocast and DDP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from halfcheck import FactorValue, Job, Policy, Scenario
from halfcheck_strategies.common import offers
from halfcheck_strategies.native.adapters import NativeAmp

MULTIPLE = 16  # the fp8 kernels take only matrices whose sizes are multiples of this
FIRST_GPU_WITH_FP8 = (8, 9)  # as a compute capability

MODELS = {"fp8_mlp": "aligned_mlp", "fp8_decoder": "aligned_decoder", "fp8_decoder.recomputed": "aligned_recomputed"}


class Float8(NativeAmp):
    """The linear layers multiply in fp8, and everything else runs under autocast with fp32 weights."""

    precisions = ("bf16",)
    packages = ("torchao",)
    cpu_shims = ("torchao casts to fp8 and emulates the products, through its own setting `emulate`",)

    def policy(self, precision: str) -> Policy:
        policy = super().policy(precision)
        return replace(policy, fp8_multiple=MULTIPLE, features=policy.features - {"compile"})

    def scenarios(self) -> Sequence[Scenario]:
        return ()  # DDP's settings are tried on a model that has no layer for fp8

    def factor_values(self) -> Sequence[FactorValue]:
        models = (
            FactorValue("model", name, partial(replace, workload=workload, requires=("fp8",)))
            for name, workload in MODELS.items()
        )
        return offers.values(self, *models, *super().factor_values())

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        is_users_model = ":" in scenario.workload
        if is_users_model or "fp8" in scenario.requires:
            return super().refuses(scenario, precision)
        return (
            f"fp8 needs layers whose sizes are multiples of {MULTIPLE}, "
            "and of the built-in models only those of the `fp8_*` scenarios have any"
        )

    def warm_up(self, device: str) -> None:
        super().warm_up(device)
        convert_to_float8_training(nn.Identity())  # the first conversion imports Inductor

    def wrap(self, job: Job) -> nn.Module:
        convert_to_float8_training(job.model(), module_filter_fn=self.converts, config=self.config(job))
        return super().wrap(job)

    def converts(self, layer: nn.Module, name: str) -> bool:
        """A subclass of `nn.Linear` is left alone, since torchao would drop its own forward pass."""
        return type(layer) is nn.Linear and layer.in_features % MULTIPLE == 0 and layer.out_features % MULTIPLE == 0

    def config(self, job: Job) -> Float8LinearConfig:
        has_fp8 = job.device.type == "cuda" and torch.cuda.get_device_capability(job.device) >= FIRST_GPU_WITH_FP8
        # A weight's gradient is a product over the rows of the batch, whose number need not be such a multiple.
        return Float8LinearConfig(emulate=not has_fp8, pad_inner_dim=True)
