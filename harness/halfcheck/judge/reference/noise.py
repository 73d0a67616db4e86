"""The noise model: fp32 arithmetic with the rounding errors that half precision could have made."""

import random
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfcheck.spec.precision import roundoff

# A sample has as many roundings as a real run, each as large. Kernels add a few inside one operator
# (a bias after a product, attention weights before theirs), and the real run is itself a draw. Three
# times the largest of 64 samples lies some seven standard deviations out, which leaves room for both.
MARGIN = 3.0
# Samples are drawn only while a check would fail, so this bounds the cost of a failure.
MOST_SAMPLES = 64
# A real error in the tail can flip a ReLU that few ordinary samples flip. So in a model with kinks,
# the samples after these are made with MARGIN times the error, instead of being multiplied by it.
PLAIN_SAMPLES = 16
# Roundings of the two scalars that multiply every gradient, the loss scale's share and the mean's 1/n.
# They shift all elements alike and never average out, so they count at their worst.
SCALAR_ROUNDINGS = 2
# Half kernels accumulate in fp32 and round once, while in fp32 every addition rounds. A sum of 2^16
# terms, longer than any layer's, then errs by about the root of that many roundings.
FP32_ROUNDINGS = 2.0**8

# These only move or select values, and so never round.
EXACT = {
    *("_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy", "embedding", "fill", "gather"),
    *("index", "index_select", "masked_fill", "neg", "relu", "select_backward", "slice_backward", "stack"),
    *("threshold_backward", "tril", "triu", "where", "zero"),
    *(
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "new_zeros",
        "zeros",
        "zeros_like",
    ),
}
# These level off at 1, which half holds exactly, and their derivatives depend on that. So they round on
# the true grid; their inputs already differ from sample to sample.
SATURATING = {"tanh", "sigmoid", "erf", "_softmax", "_safe_softmax"}
KINKS = (
    *(
        "relu",
        "leaky_relu",
        "_prelu",
        "elu",
        "threshold",
        "hard",
        "clamp",
        "abs",
        "sign",
        "sgn",
        "floor",
        "round",
    ),
    *("max", "min", "amax", "amin", "adaptive_max", "argmax", "topk", "sort", "l1_loss", "median"),
)
COMPARISONS = {"gt", "ge", "lt", "le"}


def unit(dtype: torch.dtype) -> float:
    """The relative error that the model gives one operator."""
    return roundoff(dtype) * (FP32_ROUNDINGS if dtype == torch.float32 else 1)


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the judge compiles nothing, and the guard against it costs seconds of imports


class Rounding(Mode):
    """Rounds every operator's result to half precision, on a grid stretched by a random factor.

    Unlike added noise, this gives equal values equal errors, and flushes small values to zero.
    """

    def __init__(self, dtype: torch.dtype, seed: str, amplitude: float = 1.0) -> None:
        super().__init__()
        self.met_kink = False
        self._dtype = dtype
        self._random = random.Random(seed)
        self._amplitude = amplitude * unit(dtype) / roundoff(dtype)

    def coin(self) -> bool:
        return self._random.random() < 0.5

    def round(self, x: torch.Tensor, stretched: bool = True) -> torch.Tensor:
        # One octave holds every alignment of the grid. Below 1, underflow comes no later than it really does.
        stretch = 2 ** -self._random.random() if stretched else 1.0
        error = x * stretch
        error.copy_(error.to(self._dtype)).div_(stretch).sub_(x)
        error.nan_to_num_(0, 0, 0)  # overflow is the skip check's subject, and masks must stay as they are
        return error.mul_(self._amplitude).add_(x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        self.met_kink |= name.startswith(KINKS) or (name in COMPARISONS and args[0].is_floating_point())
        if func.is_view or name in EXACT or torch.Tag.inplace_view in func.tags:
            return result
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if "scaled_dot_product" in name and "backward" not in name:
            outputs = outputs[:1]  # fused attention keeps its log-sum-exp in fp32
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.dtype == torch.float32 and output.dim() > 0:
                output.copy_(self.round(output, stretched=name not in SATURATING))
        return result
