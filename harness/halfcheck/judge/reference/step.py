"""The fp32 reference: one step's gradient over all ranks and micro-batches, from a given state."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from halfcheck.judge.reference.interface import Result, Tensors
from halfcheck.judge.reference.noise import Rounding
from halfcheck.spec.case import Case
from halfcheck.trace.observer import Observation


class Rerun:
    def __init__(self, case: Case, task: Any, data: Any) -> None:
        self.case = case
        self.task, self._data = task, data
        self.parameters = dict(self.task.model.named_parameters())
        self.trainable = [name for name, value in self.parameters.items() if value.requires_grad]
        self.weights: Tensors = {name: value.data for name, value in self.parameters.items()}
        self.buffers: Tensors = dict(self.task.model.named_buffers(remove_duplicate=False))
        self._rounded: set[str] = set()
        self._certain: set[str] = set()

    def load(self, masters: Tensors, buffers: Tensors) -> None:
        self.weights |= {name: value.float() for name, value in masters.items()}
        self.buffers |= {name: value.float() if value.is_floating_point() else value for name, value in buffers.items()}
        for name, parameter in self.parameters.items():
            parameter.data = self.weights[name]

    def follow(self, observed: Observation) -> None:
        """From now on, round the weights that the strategy's layers computed with rounded.

        That error is no noise: updates too small to change a half weight all point the same way.
        """
        half, uses = {self.case.precision}, defaultdict(list)
        names = {id(value): name for name, value in self.parameters.items()}
        for prefix, module in self.task.model.named_modules():
            own = list(module.parameters(recurse=False))
            # Autocast rounds the weights of a matrix product, and leaves those of a norm or an embedding.
            product = observed.outputs.get(prefix) == half and any(value.dim() > 1 for value in own)
            for value in own:
                name = names[id(value)]
                uses[name].append(product or {dtype for dtype, _ in observed.weights.get(name, ())} == half)
        self._rounded = {name for name, rounds in uses.items() if any(rounds)}
        self._certain = {name for name, rounds in uses.items() if all(rounds)}

    def _weight(self, name: str, noise: Rounding | None) -> torch.Tensor:
        master, rounds = self.weights[name], name in self._rounded
        if noise and name not in self._certain:
            if noise.coin():
                return noise.round(master)
            rounds = not rounds
        return master.to(self.case.dtype).float() if rounds else master

    def micro_batches(
        self, step: int, noise: Rounding | None = None, kept: range | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Each rank's micro-batches, with the model's buffers reset for each rank."""

        def copy(x: torch.Tensor) -> torch.Tensor:
            return noise.round(x) if noise and x.is_floating_point() else x.clone()

        for rank in range(self.case.ranks):
            for name, value in self.buffers.items():
                owner, _, key = name.rpartition(".")
                setattr(self.task.model.get_submodule(owner), key, copy(value))
            for index, batch in enumerate(self._data(step, rank)):
                if kept is None or index in kept:
                    yield rank, tree_map_only(torch.Tensor, copy, batch)

    def take_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self.parameters.items():
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                yield name, gradient.to_dense()

    def run(self, step: int, noise: Rounding | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        """With `noise`, the pass as half precision might have computed it under this loss scale.

        With `kept`, as if the other micro-batches had been lost.
        """
        accumulation, ranks = self.case.scenario.accumulation, self.case.ranks
        rounded = noise.round if noise else lambda x: x
        for name, parameter in self.parameters.items():
            parameter.data = self._weight(name, noise)
        result = Result({}, 0.0, {})
        for rank, batch in self.micro_batches(step, noise, kept):
            with noise or nullcontext():
                loss = self.task(batch)
                loss.backward(torch.tensor(scale / accumulation))
            result.loss += loss.item() / (accumulation * ranks)
            # Frameworks accumulate, divide and all-reduce in half precision too.
            for name, gradient in self.take_gradients():
                share = rounded(gradient.div_(ranks))
                total = result.gradients.get(name)
                result.gradients[name] = share if total is None else rounded(total.add_(share))
            if rank == 0:
                result.buffers = dict(self.task.model.named_buffers(remove_duplicate=False))
        for gradient in result.gradients.values():
            gradient.div_(scale)
        self.load({}, {})
        return result
