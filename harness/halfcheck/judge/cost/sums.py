"""Works out what it costs to add gradients in half precision, over a step's passes and over its ranks."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from halfcheck.judge.cost.distances import Sketches
from halfcheck.tensors.values import norm

Samples = list[list[Sketches]]  # the same few elements of each gradient, by rank and pass


def errors_of_accumulation(samples: Samples, dtype: torch.dtype) -> dict[str, float]:
    return _errors(samples, dtype, torch.float32)


def errors_of_reduction(samples: Samples, dtype: torch.dtype) -> dict[str, float]:
    """Ranks are taken to be added one after the other, as in a ring, and to divide first."""
    return _errors(samples, torch.float32, dtype)


def _errors(samples: Samples, over_passes: torch.dtype, over_ranks: torch.dtype) -> dict[str, float]:
    exact, rounded = (_mean(samples, *dtypes) for dtypes in ((torch.float32,) * 2, (over_passes, over_ranks)))
    return {name: norm(rounded[name] - true) / norm(true) for name, true in exact.items() if true.any()}


def _mean(samples: Samples, over_passes: torch.dtype, over_ranks: torch.dtype) -> Sketches:
    ranks = (_sum(passes, over_passes) for passes in samples)
    return _sum(({name: x / len(samples) for name, x in own.items()} for own in ranks), over_ranks)


def _sum(shares: Iterable[Sketches], dtype: torch.dtype) -> Sketches:
    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), dtype=dtype))
    for share in shares:
        for name, values in share.items():
            sums[name] = sums[name] + values.to(dtype)
    return {name: total.float() for name, total in sums.items()}
