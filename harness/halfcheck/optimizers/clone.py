"""Clones a live optimizer of any class for some of its tensors, so that the clone can step without touching it."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.spec.precision import HALF
from halfcheck.tape import randomness
from halfcheck.tape.modes import NoticingDraws
from halfcheck.tape.recorder import arguments_at
from halfcheck.tape.schemas import schema_of
from halfcheck.tensors.values import local

ByTensor = Mapping[torch.Tensor, torch.Tensor]  # a value for each of the live optimizer's tensors
# A scheduler puts a `step` on the instance, which steps the live optimizer.
NOT_CLONED = ("step", "state", *torch_internals.FUSED_SCALER_ATTRIBUTES)


class Clone:
    """A copy of an optimizer, with its state and its other attributes, in which only the chosen tensors have values."""

    def __init__(
        self, live: Optimizer, step: Callable[..., Any], chosen: list[torch.Tensor], dtype: torch.dtype | None = None
    ) -> None:
        """With `dtype`, the tensors are widened to it, and so is all state that has their dtype."""
        self._step = step
        self._confinement = _Confinement(live)
        copies: dict[int, Any] = {}
        for tensor in (tensor for group in live.param_groups for tensor in group["params"]):
            copies[id(tensor)] = nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        self.weights = {tensor: nn.Parameter(_copy(tensor, tensor.dtype, dtype)) for tensor in chosen}
        for tensor, weight in self.weights.items():
            copies[id(tensor)] = weight
            vars(weight).update(vars(tensor))
            for value in filter(torch.is_tensor, live.state.get(tensor, {}).values()):
                copies[id(value)] = _copy(value, tensor.dtype if value.dim() else None, dtype)
        self.optimizer = copies[id(live)] = object.__new__(type(live))
        for name, value in vars(live).items():
            if name not in NOT_CLONED:
                is_hooks = name.startswith("_optimizer_") and name.endswith("_hooks")
                vars(self.optimizer)[name] = OrderedDict() if is_hooks else copy.deepcopy(value, copies)
        for group in self.optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if not weight.is_meta]
        self.optimizer.param_groups = [group for group in self.optimizer.param_groups if group["params"]]
        state = {key: x for key, x in live.state.items() if not torch.is_tensor(key) or key in self.weights}
        self.optimizer.state = defaultdict(dict, copy.deepcopy(state, copies))

    @property
    def has_drawn(self) -> bool:
        return self._confinement.has_drawn

    def step(self, gradients: ByTensor, count: int = 1) -> "Clone":
        """Take steps on the same gradients, with the random numbers that the live optimizer is about to get."""
        with randomness.undisturbed(), self._confinement:
            for _ in range(count):
                for tensor, weight in self.weights.items():
                    weight.grad = gradients[tensor].to(weight, copy=True)
                self._step(self.optimizer)
        return self

    def resume_from(self, other: "Clone") -> "Clone":
        """Take on another clone's weights and `state_dict`, as loading its checkpoint would."""
        with randomness.undisturbed(), self._confinement:
            for tensor, weight in self.weights.items():
                weight.detach().copy_(other.weights[tensor].detach())
            self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        return self

    def set(self, setting: str, change: Callable[[Any, torch.Tensor], Any]) -> "Clone":
        """Give each group `change(its setting, one of its live tensors)` in place of a setting that it has."""
        live = {weight: tensor for tensor, weight in self.weights.items()}
        for group in self.optimizer.param_groups:
            tensor = next((live[weight] for weight in group["params"] if weight in live), None)
            if tensor is not None and group.get(setting):
                group[setting] = change(group[setting], tensor)
        return self

    def state_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        state = self.optimizer.state[self.weights[tensor]]
        return list(filter(torch.is_tensor, torch_internals.tree_leaves(state)))


class _Confinement(NoticingDraws):
    """Stops a clone that would wait for other ranks, or that has kept a way to write to the live tensors."""

    def __init__(self, live: Optimizer) -> None:
        super().__init__()
        weights = [tensor for group in live.param_groups for tensor in group["params"]]
        kept = [*live.state.values(), *map(vars, weights)]  # some optimizers keep their state on the weights
        tensors = [*weights, *(x.grad for x in weights), *torch_internals.tree_leaves(kept)]
        self._live = {torch_internals.storage_address(local(x)) for x in tensors if _is_dense(x)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in torch_internals.COLLECTIVE_NAMESPACES:
            raise NoReference("it exchanges tensors with other ranks")
        written = filter(_is_dense, arguments_at(schema_of(func).written, args, kwargs or {}))
        if not self._live.isdisjoint(torch_internals.storage_address(local(x)) for x in written):
            raise NoReference("it writes to tensors that it does not hold")
        return super().__torch_dispatch__(func, types, args, kwargs)


def _is_dense(x: Any) -> bool:
    return torch.is_tensor(x) and x.layout == torch.strided


def _copy(tensor: torch.Tensor, widened: torch.dtype | None, dtype: torch.dtype | None) -> torch.Tensor:
    is_widened = dtype and tensor.dtype == widened and tensor.dtype in (*HALF, torch.float32)
    return local(tensor).detach().to(dtype if is_widened else tensor.dtype, copy=True)
