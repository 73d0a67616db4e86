"""Watches the model itself, so that no adapter has to be believed about what the layers did."""

import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from halfcheck.spec.precision import name_of


def digest(tensor: torch.Tensor) -> int:
    """Return a checksum of the values, in which -0 equals 0: gathering by summation loses that sign."""
    return zlib.crc32((tensor.detach() + 0).cpu().reshape(-1).view(torch.uint8).numpy().data)


@dataclass
class Observation:
    """What happened in the model during one step."""

    losses: list[float] = field(default_factory=list)
    outputs: dict[str, set[str]] = field(default_factory=dict)
    """The dtypes that each layer with weights returned."""
    weights: dict[str, set[tuple[str, int]]] = field(default_factory=dict)
    """The dtypes and digests of each weight, as its layers were handed it."""
    created: dict[str, str] = field(default_factory=dict)
    """The dtype of each weight as it left a framework's init context."""
    first_non_finite: str | None = None


class Observer:
    def __init__(self, task: nn.Module, model: nn.Module, created: bool = False) -> None:
        """Watch the layers of `model`, and the losses that `task` returns."""
        self._observed = Observation()
        self._watching = True
        # Frameworks later wrap modules and swap parameters, so the names are settled now.
        self._modules = dict(model.named_modules())
        names = {id(value): name for name, value in model.named_parameters()}
        if created:
            self._observed.created = {name: name_of(value.dtype) for name, value in model.named_parameters()}
        for name, module in self._modules.items():
            own = {key: names[id(value)] for key, value in module.named_parameters(recurse=False)}
            # These hooks come before a framework's own, so sharded weights are still gathered in them.
            module.register_forward_hook(partial(self._after_layer, name or type(module).__name__, own))
        task.register_forward_hook(lambda _, __, loss: self._observed.losses.append(loss.item()))

    def take(self, keep_watching: bool) -> Observation:
        observed, self._observed, self._watching = self._observed, Observation(), keep_watching
        return observed

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{key}".lstrip("."): value
            for prefix, module in self._modules.items()
            for key, value in module.named_buffers(recurse=False)
        }

    def _after_layer(self, name: str, own: dict[str, str], module: nn.Module, _: Any, output: Any) -> None:
        if not self._watching:
            return
        for key, weight_name in own.items():
            weight = getattr(module, key)
            self._observed.weights.setdefault(weight_name, set()).add((name_of(weight.dtype), digest(weight)))
        floats = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if own and floats:
            self._observed.outputs.setdefault(name, set()).add(name_of(floats[0].dtype))
        for tensor in floats:
            self._note_non_finite(f"the output of {name}", tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(self._note_non_finite, f"the gradient at the output of {name}"))

    def _note_non_finite(self, where: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and self._observed.first_non_finite is None and not tensor.isfinite().all():
            self._observed.first_non_finite = where
