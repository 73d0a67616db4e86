"""The rule for any optimizer: a second one of its class takes the same steps in plain PyTorch."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck.errors import NoReference
from halfcheck.optimizers.rounding import FP32_ERROR
from halfcheck.replay.interface import Tensors
from halfcheck.replay.noise import MARGIN
from halfcheck.spec.precision import HALF
from halfcheck.tape import randomness
from halfcheck.tape.modes import Mode
from halfcheck.tensors.values import norm

# The errors of a whole tensor's elements add up to much the same norm in every run, so a few runs tell its size.
ROUGH_TWINS = 4


@dataclass(frozen=True)
class TwinWeight:
    """A master after the twin's step."""

    value: torch.Tensor
    allowed: float
    """How far from this value, in L2, rounding can take the stack's master."""

    @classmethod
    def of(cls, before: torch.Tensor, after: torch.Tensor, spread: float = 0.0) -> "TwinWeight":
        """Allow for fp32's rounding, and for the `spread` of twins that rounded their half results anew."""
        return cls(after, FP32_ERROR * (norm(after) + norm(after - before)) + MARGIN * spread)


class Twin:
    """An optimizer with a state of its own. Each step starts from the stack's masters and takes its gradient."""

    def __init__(self, build: Callable[[Tensors], Optimizer]) -> None:
        self._build = build
        self._twins: list[tuple[Tensors, Optimizer]] = []
        self._steps = 0

    def copy(self) -> "Twin":
        """Return a twin with this one's state, which then goes its own way."""
        other = Twin(self._build)
        other._twins, other._steps = copy.deepcopy(self._twins), self._steps
        return other

    def step(self, masters: Tensors, gradients: Mapping[str, torch.Tensor], lrs: list[float]) -> dict[str, TwinWeight]:
        self._steps += 1
        watch = _HalfRoundingMode(shakes=False)
        exact = self._step_of(0, watch, masters, gradients, lrs)
        # Muon computes in bf16, and some optimizers draw random numbers. Runs that round anew measure what that allows.
        count = len(self._twins) - 1
        if self._steps == 1 and watch.is_rough:
            count = ROUGH_TWINS
        rough = [self._step_of(at + 1, _HalfRoundingMode(shakes=True), masters, gradients, lrs) for at in range(count)]
        found = {}
        for name, weight in exact.items():
            spread = max(((other[name] - weight).norm().item() for other in rough), default=0)
            found[name] = TwinWeight.of(masters[name].cpu(), weight.cpu(), spread)
        return found

    def _step_of(
        self, index: int, mode: Mode, masters: Tensors, gradients: Mapping[str, torch.Tensor], lrs: list[float]
    ) -> Tensors:
        try:
            if index == len(self._twins):
                weights = {name: value.detach().clone().requires_grad_() for name, value in masters.items()}
                self._twins.append((weights, self._build(weights)))
            weights, optimizer = self._twins[index]
            for name, weight in weights.items():
                weight.data.copy_(masters[name])
                weight.grad = gradients[name].to(weight, copy=True) if name in gradients else None
            for group, lr in zip(optimizer.param_groups, lrs, strict=True):
                group["lr"] = lr
            with randomness.seeded(self._steps * (ROUGH_TWINS + 1) + index), mode:
                optimizer.step()
        except Exception as error:  # the optimizer is the workload's own
            raise NoReference(f"a step of its optimizer raised {type(error).__name__}: {error}") from error
        return {name: weight.detach().float() for name, weight in weights.items()}


class _HalfRoundingMode(Mode):
    """Notes whether a step is less exact than fp32. If it `shakes`, it also rounds each half result anew."""

    def __init__(self, shakes: bool) -> None:
        super().__init__()
        self.is_rough, self._shakes = False, shakes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        half = isinstance(result, torch.Tensor) and result.dtype in HALF and not func.is_view
        self.is_rough |= half or torch.Tag.nondeterministic_seeded in func.tags
        if half and self._shakes:
            error = torch.empty_like(result, dtype=torch.float32).uniform_(-1, 1) * torch.finfo(result.dtype).eps
            result.copy_(result * (1 + error))
        return result
