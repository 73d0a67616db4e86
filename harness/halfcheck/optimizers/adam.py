"""The update rule of Adam and AdamW. The gradient is read from the change in the first moment."""

import numpy as np
import torch

from halfcheck.optimizers.rounding import Arithmetic, Move
from halfcheck.optimizers.rule import Arrays, Inverted, Slots, UpdateRule
from halfcheck.spec.precision import roundoff
from halfcheck.spec.state_kinds import MASTER


class Adam(UpdateRule):
    counts_steps = True

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if self.settings.amsgrad else ("exp_avg", "exp_avg_sq")

    def invert(self, lr: float, count: int, old: Arrays, new: Arrays, arithmetic: Arithmetic) -> Inverted:
        settings, error, tiny = self.settings, arithmetic.error, arithmetic.tiny
        beta1, beta2 = settings.betas
        weight, mean, square = old[MASTER], new["exp_avg"], new["exp_avg_sq"]
        # Adam adds weight decay to the gradient. AdamW shrinks the weight itself.
        if settings.kind == "adamw":
            coupled, shrinkage = 0 * weight, lr * settings.weight_decay
        else:
            coupled, shrinkage = settings.weight_decay * weight, 0.0
        old_mean, old_square = (old[key] if key in old else 0 * weight for key in ("exp_avg", "exp_avg_sq"))
        total = (mean - beta1 * old_mean) / (1 - beta1)
        slack = (arithmetic.carried * (abs(mean) + abs(old_mean)) + tiny) / (1 - beta1)
        slack += error * (abs(total) + abs(coupled)) + arithmetic.underflow(weight)
        # Rounding a beta to fp32 moves 1 - beta by a rounding of 1, not of itself.
        rounded_beta = roundoff(torch.float32)
        square_slack = error * square + rounded_beta * total**2 + (1 - beta2) * slack * (2 * abs(total) + slack)
        slack = slack + rounded_beta / (1 - beta1) * abs(total)
        square_slack += 2 * (1 - beta2) * rounded_beta / (1 - beta1) * total**2
        expected = {"exp_avg_sq": (beta2 * old_square + (1 - beta2) * total**2, square_slack)}
        if settings.amsgrad:
            expected["max_exp_avg_sq"] = (np.maximum(old.get("max_exp_avg_sq", 0.0), square), 0 * square)
            square = new["max_exp_avg_sq"]
        first, second = 1 - beta1**count, 1 - beta2**count
        divisor = np.sqrt(square / second) + settings.eps
        move = lr / first * mean / divisor
        # In fp32, beta**count takes a rounding of beta and of a product for each step, and 1 - that magnifies them.
        corrections = 2 * count * rounded_beta * (1 / first + 1 / second)
        allowed = (error + corrections) * abs(move)
        if arithmetic.half:  # a kernel may go on with moments of which underflow leaves little in half
            allowed += abs(move) * tiny / np.maximum(square, tiny) + lr / first * tiny / divisor
        return Inverted(total - coupled, slack, expected, Move(move, allowed, shrinkage))

    def step(self, weight: torch.Tensor, gradient: torch.Tensor, state: Slots, count: int) -> None:
        settings, (beta1, beta2) = self.settings, self.settings.betas
        if settings.kind == "adam":
            gradient = gradient.add(weight, alpha=settings.weight_decay)
        else:
            weight.mul_(1 - settings.lr * settings.weight_decay)
        mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
        square = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient**2
        if settings.amsgrad:
            square = state["max_exp_avg_sq"] = square.maximum(state.get("max_exp_avg_sq", square))
        weight.sub_(
            mean / ((square / (1 - beta2**count)).sqrt() + settings.eps), alpha=settings.lr / (1 - beta1**count)
        )
