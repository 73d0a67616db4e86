"""Carries out `profile --as` for a script in fp32, by running its models under autocast.

Only torch itself knows which operators autocast would take to half precision, and a `.float()` leaves no trace in an
fp32 run. The tape is made in bf16, which needs no loss scale, and replays then round in the format that was asked for.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.patcher import Call

AS = "HALFCHECK_RUN_AS"


def is_wanted() -> bool:
    return bool(os.environ.get(AS))


@dataclass(kw_only=True)
class ForcedAutocast:
    """The wrapper of every module's call. As Accelerate does, it hands the script a model's results in fp32."""

    link: Link
    setup: Setup
    frameworks: Frameworks
    _is_inside: bool = False

    def call(self, original: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        weight = None if self._is_inside else next(module.parameters(), None)
        if weight is None:
            return original(module, *args, **kwargs)
        self._is_inside = True
        try:
            if not self._computes_in_fp32(weight):
                return original(module, *args, **kwargs)
            self.link.note_provoked()
            self.setup.is_autocast_forced = True
            with torch.autocast(weight.device.type, torch.bfloat16):
                results = original(module, *args, **kwargs)
            return torch_internals.tree_map_only(torch.Tensor, _widened, results)
        finally:
            self._is_inside = False

    def _computes_in_fp32(self, weight: torch.Tensor) -> bool:
        """A sharded model may be cast by its framework."""
        if weight.dtype != torch.float32 or weight.is_meta or self.frameworks.is_transient(weight):
            return False
        return not torch.is_autocast_enabled(weight.device.type)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
