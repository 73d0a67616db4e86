"""Watches the model itself, so that no adapter has to be believed about what the layers did."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from halfcheck.record.kernels import Fp8Use
from halfcheck.spec.precision import name_of
from halfcheck.suite.recording.fp8_layers import Fp8LayerWatch
from halfcheck.tensors.values import digest, floats, total
from halfcheck.torch_internals import dynamo_is_imported, is_dtensor

Version = tuple[str, int]  # the dtype and the digest of a tensor
MakeWhole = Callable[[str, torch.Tensor], torch.Tensor]
MOST_PENDING_BYTES = 2**28


def version(tensor: torch.Tensor) -> Version:
    return name_of(tensor.dtype), digest(tensor)


def _gather_dtensor(_: str, weight: Any) -> torch.Tensor:
    return weight.detach().full_tensor() if is_dtensor(weight) else weight


def _local_total(tensor: Any) -> torch.Tensor:
    return total(tensor.detach().to_local() if is_dtensor(tensor) else tensor)


@dataclass
class Observation:
    """What happened in the model during one step."""

    losses: list[float] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)
    """For each forward pass, a hash of the totals of all that its layers returned."""
    outputs: dict[str, set[str]] = field(default_factory=dict)
    """The dtypes that each layer with weights returned."""
    weights: dict[str, set[Version]] = field(default_factory=dict)
    """Each weight, as its layers were handed it."""
    buffers: dict[str, Version] = field(default_factory=dict)
    """Each float buffer, as the first forward pass found it."""
    created: dict[str, str] = field(default_factory=dict)
    """The dtype of each weight as it left a framework's init context."""
    first_non_finite: str | None = None
    fp8: Fp8Use | None = None
    replica: int | None = None
    """The replica that this rank is a part of, if ranks share the model."""


class Observer:
    def __init__(self, task: nn.Module, model: nn.Module, created: bool = False) -> None:
        """Watch the layers of `model`, and the losses that `task` returns."""
        self.make_whole: MakeWhole = _gather_dtensor
        self._observed = Observation()
        self._watching = True
        self._evaluating = False
        self._totals: list[float] = []
        self._has_read_buffers = False
        self._pending: list[Callable[[], None]] = []
        self._pending_bytes = 0
        # Frameworks later wrap modules and swap parameters, so the names are settled now.
        self._modules = dict(model.named_modules())
        self._task = task
        self._paths = {module: path for path, module in task.named_modules()}
        self._own_weights: dict[str, dict[str, str]] = {}
        self._fp8: Fp8LayerWatch | None = None
        self._linear_layers = [name for name, module in self._modules.items() if isinstance(module, nn.Linear)]
        names = {id(value): name for name, value in model.named_parameters()}
        if created:
            self._observed.created = {name: name_of(value.dtype) for name, value in model.named_parameters()}
        for name, module in self._modules.items():
            self._own_weights[name] = {key: names[id(value)] for key, value in module.named_parameters(recurse=False)}
            self._watch_layer(name)
        self.watch_passes(task)

    def follow_replaced_layers(self) -> None:
        """Watch each layer that a framework has put in the place of one of the model's, as torchao does."""
        present = dict(self._task.named_modules())
        kept = set(present.values())
        for name, module in self._modules.items():
            replacement = None if module in kept else present.get(self._paths[module])
            if replacement is not None and all(hasattr(replacement, key) for key in self._own_weights[name]):
                self._modules[name] = replacement
                self._watch_layer(name, prepend=True)

    def watch_fp8(self) -> None:
        """Look inside the linear layers too, for their casts to fp8."""
        self._fp8 = Fp8LayerWatch()
        for name in self._linear_layers:
            self._fp8.watch(name, self._modules[name])

    def watch_passes(self, module: nn.Module) -> None:
        """Take each call of this module for one forward pass, which returns its loss alone or under "loss"."""
        module.register_forward_pre_hook(self._before_pass)
        module.register_forward_hook(self._after_pass)

    def end_pass(self, loss: torch.Tensor) -> None:
        if not self._evaluating:
            self._read(loss, self._note_loss)

    def add_to_loss(self, term: torch.Tensor) -> None:
        if not self._evaluating:
            self._read(term, self._note_term)

    def take(self, keep_watching: bool) -> Observation:
        """Return what happened since the last call."""
        self._catch_up()
        self._has_read_buffers = False
        self._observed.fp8 = self._fp8.take() if self._fp8 else None
        observed, self._observed, self._watching = self._observed, Observation(), keep_watching
        return observed

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{key}".lstrip("."): value
            for prefix, module in self._modules.items()
            for key, value in module.named_buffers(recurse=False)
        }

    def _watch_layer(self, name: str, prepend: bool = False) -> None:
        module = self._modules[name]
        hook: Callable[..., None] = partial(self._after_layer, name or type(module).__name__, self._own_weights[name])
        if dynamo_is_imported():  # a compiled model would have the hook's own code compiled too, which can fail
            hook = torch.compiler.disable(hook)
        # These hooks come before a framework's own, so sharded weights are still gathered in them.
        module.register_forward_hook(hook, prepend=prepend)

    def _read(self, tensor: torch.Tensor, note: Callable[[torch.Tensor], None]) -> None:
        """Pass the tensor's present value to `note`, on a GPU after the step: to wait now would hide stream races."""
        if tensor.is_cuda:
            self._pending.append(partial(note, tensor.detach().to("cpu", non_blocking=True)))
            self._pending_bytes += tensor.nbytes
            if self._pending_bytes > MOST_PENDING_BYTES:  # or else the host would collect the whole model
                self._catch_up()
        elif self._pending:
            self._pending.append(partial(note, tensor.detach().clone()))
        else:
            note(tensor)

    def _catch_up(self) -> None:
        """Only here does the host wait for a GPU."""
        if self._pending:
            torch.cuda.synchronize()
        for note in self._pending:
            note()
        self._pending, self._pending_bytes = [], 0

    def _before_pass(self, *_: Any) -> None:
        self._evaluating = not torch.is_grad_enabled()
        self._read(torch.empty(0), lambda _: self._totals.clear())  # in its turn among the reads that are pending
        if self._watching and not self._evaluating:
            self._read_buffers_once()

    def _read_buffers_once(self) -> None:
        if self._has_read_buffers:
            return
        self._has_read_buffers = True
        for name, buffer in self.buffers().items():
            if buffer.is_floating_point():
                self._read(buffer, partial(self._note_buffer, name))

    def _after_pass(self, _: nn.Module, __: Any, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if loss is not None:
            self.end_pass(loss)

    def _after_layer(self, name: str, own: dict[str, str], module: nn.Module, _: Any, output: Any) -> None:
        if self._evaluating or not self._watching:
            return
        self._read_buffers_once()  # a pipeline calls the layers, and never the model
        for key, weight_name in own.items():
            self._read(self.make_whole(weight_name, getattr(module, key)), partial(self._note_weight, weight_name))
        tensors = floats(output)
        if own and tensors:
            self._observed.outputs.setdefault(name, set()).add(name_of(tensors[0].dtype))
        for tensor in tensors:
            self._read(_local_total(tensor), partial(self._note_output, name))
            if tensor.requires_grad:
                tensor.register_hook(partial(self._after_gradient, name))

    def _after_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._read(_local_total(gradient), partial(self._note_total, f"the gradient at the output of {name}"))

    def _note_buffer(self, name: str, buffer: torch.Tensor) -> None:
        self._observed.buffers[name] = version(buffer)

    def _note_weight(self, name: str, weight: torch.Tensor) -> None:
        self._observed.weights.setdefault(name, set()).add(version(weight))

    def _note_loss(self, loss: torch.Tensor) -> None:
        self._observed.losses.append(loss.item())
        self._observed.fingerprints.append(hash((*self._totals, loss.item())))

    def _note_term(self, term: torch.Tensor) -> None:
        self._observed.losses[-1] += term.item()

    def _note_output(self, name: str, value: torch.Tensor) -> None:
        self._totals.append(value.item())
        self._note_total(f"the output of {name}", value)

    def _note_total(self, where: str, value: torch.Tensor) -> None:
        if self._observed.first_non_finite is None and not math.isfinite(value.item()):
            self._observed.first_non_finite = where
