"""Tests whether the loss scale changes the loss itself, as in a penalty on gradients that were never unscaled."""

import math
from dataclasses import replace
from typing import Any

import torch

from halfcheck.record.scaling import ScaleEffect
from halfcheck.replay.replay import Replay
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.spec.objective import is_same_factor
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Constant, Operator

# For each operator, the loss scale that each of its constants holds, by position.
ScaledConstants = dict[Operator, dict[int, float]]


def effect_of_scale(taped: TapedPass, constants: ScaledConstants) -> ScaleEffect | None:
    """Replay the forward pass as it ran, and with the scale taken out of these constants. Compare the two losses."""
    unscaled = [_without(operator, constants.get(operator, {})) for operator in taped.tape.operators]
    as_run, without = _loss(taped, taped.tape.operators), _loss(taped, unscaled)
    if not (without and math.isfinite(as_run + without)) or is_same_factor(as_run, without):
        return None
    return ScaleEffect("loss", taped.source_line, largest_scale(constants), as_run / without)


def largest_scale(constants: ScaledConstants) -> float:
    return max(max(scale, 1 / scale) for scales in constants.values() for scale in scales.values())


def small_factors(taped: TapedPass, scale: float) -> ScaledConstants:
    """Return the plain numbers on a tape that are small enough to undo the scale, each with its power of that.

    The power is NaN for a number that is no plain power of the scale.
    """
    found: ScaledConstants = {}
    for operator in taped.tape.operators:
        name = name_of_operator(operator.function).removeprefix("_foreach_")
        number = operator.args[1] if name in ("mul", "div") else None
        if not (isinstance(number, int | float) and number):
            continue
        factor = abs(number if name == "mul" else 1 / number)
        if factor < scale**-0.5:  # halfway to the inverse of the scale, in orders of magnitude
            is_power = any(math.isclose(factor, scale**-power) for power in (1, 2))
            found[operator] = {1: abs(number) if is_power else math.nan}
    return found


def _without(operator: Operator, scales: dict[int, float]) -> Operator:
    def unscaled(argument: Any, scale: float) -> Any:
        values = argument.load() if isinstance(argument, Constant) else argument
        return (values.float() if torch.is_tensor(values) else values) / scale

    args = [unscaled(argument, scales[at]) if at in scales else argument for at, argument in enumerate(operator.args)]
    return replace(operator, args=tuple(args))


def _loss(taped: TapedPass, operators: list[Operator]) -> float:
    tape = replace(taped.tape, operators=operators, hooks={})
    with in_true_fp32(taped):
        return Replay(tape, taped.replay_weights((), lambda *_: None)).loss.item()
