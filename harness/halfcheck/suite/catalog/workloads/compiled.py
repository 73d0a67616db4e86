"""A model with a block that `torch.compile` turns into one kernel graph."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from halfcheck import torch_internals
from halfcheck.cache import cache_folder
from halfcheck.errors import Unavailable
from halfcheck.spec.case import Case
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.catalog.workloads.models import HIDDEN, INPUTS, OUTPUTS, regression


class CompiledBlock(nn.Module):
    """A gated layer with no sublayer, since the hooks that watch one would break the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(HIDDEN, HIDDEN) / HIDDEN**0.5)
        self.bias = nn.Parameter(torch.randn(HIDDEN) / 4)
        self.gated = torch.compile(_gated, fullgraph=True)  # which raises before it would run anything eagerly

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gated(x, self.weight, self.bias)


def _gated(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x * F.linear(x, weight, bias).sigmoid()


def prepare() -> None:
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise Unavailable(f"torch.compile needs a C++ compiler, and {compiler} is not installed")
    if torch.cuda.device_count() and not importlib.util.find_spec("triton"):
        raise Unavailable("torch.compile needs Triton on a GPU, and that is not installed")
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1" or os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        raise Unavailable("torch.compile is switched off: unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    # Each rank has a temporary folder of its own, where every case would compile anew.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")
    torch_internals.import_inductor()


def _around(block: Callable[[], Any]) -> Callable[[Case], Workload]:
    return regression(lambda: nn.Sequential(nn.Linear(INPUTS, HIDDEN), block(), nn.Linear(HIDDEN, OUTPUTS)))


WORKLOADS = {"compiled": _around(CompiledBlock), "compiled_wrapper": _around(lambda: torch.compile(CompiledBlock()))}
