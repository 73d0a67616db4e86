"""The update rule of SGD. The gradient is read from the momentum or, without one, from the weights."""

import numpy as np
import torch

from halfcheck.optimizers.rounding import Arithmetic, Move
from halfcheck.optimizers.rule import Arrays, Inverted, Slots, UpdateRule
from halfcheck.spec.state_kinds import MASTER


class Sgd(UpdateRule):
    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.settings.momentum else ()

    def invert(self, lr: float, count: int, old: Arrays, new: Arrays, arithmetic: Arithmetic) -> Inverted:
        settings, error = self.settings, arithmetic.error
        weight = old[MASTER]
        decay = settings.weight_decay * weight
        if not settings.momentum:
            if not lr:
                return Inverted(0 * weight, np.full_like(weight, np.inf), {}, Move(0 * weight, 0 * weight))
            total = (weight - new[MASTER]) / lr
            # Only the last operation, the subtraction, rounds at the size of the weight.
            last = arithmetic.last_rounding(weight, new[MASTER]) / lr
            slack = last + error * (abs(total) + abs(decay)) + arithmetic.underflow(total) / lr
            return Inverted(total - decay, slack + arithmetic.underflow(weight), {}, None)
        buffer = new["momentum_buffer"]
        carried = settings.momentum * old.get("momentum_buffer", 0 * weight)
        share = 1 - settings.dampening if "momentum_buffer" in old else 1.0
        total = (buffer - carried) / share
        slack = (arithmetic.carried * (abs(buffer) + abs(carried)) + error * abs(decay)) / share
        if arithmetic.half:
            slack += error * abs(total) + arithmetic.underflow(weight)
        move = lr * (total + settings.momentum * buffer if settings.nesterov else buffer)
        allowed = error * abs(move) + lr * slack + arithmetic.underflow(abs(total) + abs(buffer))
        return Inverted(total - decay, slack, {}, Move(move, allowed))

    def step(self, weight: torch.Tensor, gradient: torch.Tensor, state: Slots, count: int) -> None:
        settings = self.settings
        move = gradient.add(weight, alpha=settings.weight_decay)
        if settings.momentum:
            old = state.get("momentum_buffer")
            new = move if old is None else settings.momentum * old + (1 - settings.dampening) * move
            state["momentum_buffer"], move = new, move + settings.momentum * new if settings.nesterov else new
        weight.sub_(move, alpha=settings.lr)
