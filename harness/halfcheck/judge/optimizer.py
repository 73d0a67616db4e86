"""Reads an optimizer step backwards to find the gradient that it applied, and forwards to check the rest.

All of it is in float64. A result may be off by ROUNDINGS roundings of each term that went into it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from halfcheck.precision import roundoff
from halfcheck.scenario import Optim
from halfcheck.trace import MASTER

# The longest chain is Adam's update: two bias corrections, two roots, eps, three divisions, the
# learning rate, the decay and the subtraction, with five settings that a kernel may round to fp32.
ROUNDINGS = 16
CHUNK = 2**16  # elements at a time, so that the float64 copies stay small

Slots = dict[str, torch.Tensor]
Arrays = dict[str, np.ndarray]
Expected = dict[str, tuple[np.ndarray, np.ndarray]]  # each slot's value, and how far off it may be


@dataclass
class Reading:
    gradient: torch.Tensor
    slack: float = 0.0
    """How far, in L2, rounding in the optimizer can have moved `gradient`."""
    wrong: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Slots that do not follow from that gradient: their worst element's error and allowance."""


def slots_of(settings: Optim) -> tuple[str, ...]:
    if settings.kind == "sgd":
        return ("momentum_buffer",) if settings.momentum else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if settings.amsgrad else ("exp_avg", "exp_avg_sq")


def chunks(tensors: Slots) -> Iterator[Arrays]:
    flat = {key: value.reshape(-1) for key, value in tensors.items()}
    for start in range(0, len(next(iter(flat.values()))), CHUNK):
        yield {key: value[start : start + CHUNK].double().numpy() for key, value in flat.items()}


def read(settings: Optim, lr: float, count: int, before: Slots, after: Slots) -> Reading:
    """`count` is the number of this step. A slot that `before` lacks has not been started."""
    dtype = after[MASTER].dtype
    error = ROUNDINGS * roundoff(dtype)
    tiny = torch.finfo(dtype).smallest_normal  # kernels may flush anything below it
    rule = _sgd if settings.kind == "sgd" else _adam
    reading = Reading(torch.empty(after[MASTER].numel()))
    squares = 0.0
    for index, (old, new) in enumerate(zip(chunks(before), chunks(after), strict=True)):
        gradient, slack, expected = rule(settings, lr, count, old, new, error)
        reading.gradient[index * CHUNK : (index + 1) * CHUNK] = torch.from_numpy(gradient)
        squares += float(np.square(slack + tiny).sum())
        for slot, (value, allowed) in expected.items():
            off = np.abs(new[slot] - value)
            worst = np.argmax(off - allowed)
            if not off[worst] <= allowed[worst] + tiny:
                reading.wrong.setdefault(slot, (float(off[worst]), float(allowed[worst])))
    reading.slack = math.sqrt(squares)
    if settings.maximize:
        reading.gradient.neg_()
    return reading


def _sgd(
    settings: Optim, lr: float, count: int, old: Arrays, new: Arrays, error: float
) -> tuple[np.ndarray, np.ndarray, Expected]:
    weight = old[MASTER]
    decay = settings.weight_decay * weight
    if not settings.momentum:
        if not lr:
            return 0 * weight, np.full_like(weight, np.inf), {MASTER: (weight, 0 * weight)}
        total = (weight - new[MASTER]) / lr
        # Only the last operation, the subtraction, rounds at the size of the weight.
        last = error / ROUNDINGS * abs(new[MASTER]) / lr
        return total - decay, last + error * (abs(total) + abs(decay)), {}
    buffer = new["momentum_buffer"]
    carried = settings.momentum * old.get("momentum_buffer", 0 * weight)
    share = 1 - settings.dampening if "momentum_buffer" in old else 1.0
    total = (buffer - carried) / share
    slack = error * (abs(buffer) + abs(carried) + abs(decay)) / share
    move = lr * (total + settings.momentum * buffer if settings.nesterov else buffer)
    return total - decay, slack, {MASTER: (weight - move, error * (abs(weight) + abs(move)) + lr * slack)}


def _adam(
    settings: Optim, lr: float, count: int, old: Arrays, new: Arrays, error: float
) -> tuple[np.ndarray, np.ndarray, Expected]:
    beta1, beta2 = settings.betas
    weight, mean, square = old[MASTER], new["exp_avg"], new["exp_avg_sq"]
    decay = settings.weight_decay * weight
    coupled = decay * (settings.kind == "adam")
    old_mean, old_square = (old[key] if key in old else 0 * weight for key in ("exp_avg", "exp_avg_sq"))
    total = (mean - beta1 * old_mean) / (1 - beta1)
    slack = error * ((abs(mean) + abs(old_mean)) / (1 - beta1) + abs(total) + abs(coupled))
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
    move = lr / first * mean / (np.sqrt(square / second) + settings.eps)
    # In fp32, beta**count takes a rounding of beta and of a product for each step, and 1 - that magnifies them.
    corrections = 2 * count * rounded_beta * (1 / first + 1 / second)
    decayed = weight - lr * (decay - coupled)
    expected[MASTER] = (decayed - move, error * abs(weight) + (error + corrections) * abs(move))
    return total - coupled, slack, expected
