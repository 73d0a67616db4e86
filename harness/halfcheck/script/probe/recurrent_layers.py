"""Wraps the calls of recurrent layers, to keep those with dropout away from cuDNN."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.script.probe.patcher import Call
from halfcheck.tape import randomness


@dataclass(kw_only=True)
class RecurrentWrappers:
    """Runs a layer in torch's own operators where no tape could hold its masks, and has the verdict say so."""

    setup: Setup

    def call(self, original: Call, layer: nn.RNNBase, /, *args: Any, **kwargs: Any) -> Any:
        is_on_gpu = any(weight.is_cuda for weight in layer.parameters())
        if not (is_on_gpu and torch.backends.cudnn.enabled and layer.training and randomness.drops_inside(layer)):
            return original(layer, *args, **kwargs)
        self.setup.not_seen.add(randomness.OTHER_RECURRENT_KERNEL)
        with torch_internals.without_cudnn():
            return original(layer, *args, **kwargs)
