"""Says where each layer's activations and gradients lie in the range of fp16, and which loss scales would work."""

import math
from collections.abc import Mapping

import torch

from halfcheck.judge.cost.distances import Yardstick
from halfcheck.judge.cost.places import PlaceCosts
from halfcheck.record.rounding import LayerMagnitudes
from halfcheck.replay.magnitudes import Magnitudes
from halfcheck.report.profile import LayerRange, Ranges, Span
from halfcheck.spec.formats import FP16

USUAL_SCALE = 2.0**16  # torch's scaler begins here, and comes down until nothing overflows
MOST_EXPONENTS = 64
TAIL = 0.01  # of the elements, which the picture of a span leaves out at its lower end

Layers = dict[str, LayerMagnitudes]


def describe(layers: Layers, scale: float | None, survives: bool) -> Ranges:
    """`scale` is the loss scale under which fp16 runs. For a script in another format, a scaler's is taken."""
    scale = scale or scale_of_a_scaler(layers)
    rows = [LayerRange(name, _span(own.activations, 1.0), _span(own.gradients, scale)) for name, own in layers.items()]
    lowest, highest = _lowest_scale(layers), _highest_scale(layers)
    return Ranges(survives=survives, scale=scale, lowest_scale=lowest, highest_scale=highest, layers=rows)


def forward_survives(layers: Layers, costs: PlaceCosts, shapes: Mapping[str, torch.Size]) -> bool:
    """Tell whether nothing overflows fp16, or what follows absorbs the infinity, as the tanh of a GELU does."""
    if all(layer.activations.largest <= FP16.largest for layer in layers.values()):
        return True
    unlimited = costs.gradient_within(math.inf)
    return (
        Yardstick.of(unlimited, unlimited, shapes).measure(costs.gradient_within(FP16.largest)).typical <= FP16.roundoff
    )


def scale_of_a_scaler(layers: Layers) -> float:
    return min(USUAL_SCALE, _highest_scale(layers))


def _highest_scale(layers: Layers) -> float:
    largest = max((layer.gradients.largest for layer in layers.values()), default=0.0)
    return 2.0 ** min(math.floor(math.log2(FP16.largest / largest)), MOST_EXPONENTS) if largest else USUAL_SCALE


def _lowest_scale(layers: Layers) -> float:
    """Return the least scale under which underflow costs no layer more than one rounding does."""
    gradients = [layer.gradients for layer in layers.values()]
    scales = (2.0**exponent for exponent in range(-MOST_EXPONENTS, MOST_EXPONENTS + 1))
    working = (scale for scale in scales if all(each.underflow_error(scale) <= FP16.roundoff for each in gradients))
    return next(working, 2.0**MOST_EXPONENTS)


def _span(magnitudes: Magnitudes, scale: float) -> Span | None:
    headroom = magnitudes.headroom(scale)
    if headroom is None:
        return None
    return Span(
        smallest=magnitudes.quantile(TAIL) * scale,
        largest=magnitudes.largest * scale,
        headroom=headroom,
        flushed=magnitudes.flushed(scale),
    )
