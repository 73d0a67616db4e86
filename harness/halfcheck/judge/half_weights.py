"""What rounding does, over several steps, to the updates of weights that have no fp32 masters."""

from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.rounding import Bias
from halfcheck.record.rounding import HalfAverage
from halfcheck.record.step import StepRecord

Steps = list[list[StepRecord]]  # of one optimizer, by step and rank


def swallowed(steps: Steps) -> float | None:
    """Return the share of the update, by its summed size, that is too small to change a half weight."""
    sizes = lost_by_weight(steps).values()
    due = sum(each.due for each in sizes)
    return sum(each.lost for each in sizes) / due if due else None


def lost_by_weight(steps: Steps) -> dict[str, LostUpdate]:
    """Return the sums over the steps and ranks. The shares at lower rates are those of the last step."""
    # On the first step it does not show yet whether the learning rate is rising.
    later = [record for records in steps[1:] or steps for record in records]
    # A weight that starts at zero, as LoRA's second matrix does, takes every update until it has grown.
    taken = (record for records in steps for record in records if not record.update.skipped)
    grown = next((set(record.update.lost_to_rounding) for record in taken), set())
    sums: dict[str, LostUpdate] = {}
    for name, own in (each for record in later for each in record.update.lost_to_rounding.items()):
        if name in grown:
            earlier = sums.get(name, LostUpdate(0.0, 0.0))
            sums[name] = own._replace(due=earlier.due + own.due, lost=earlier.lost + own.lost)
    return sums


def averages(steps: Steps) -> list[HalfAverage]:
    """Return the latest updates of rank 0's moving averages in half precision."""
    updates = (records[0].loop.half_averages for records in reversed(steps) if records[0].loop)
    return next(filter(None, updates), [])


def peak_lr(steps: Steps) -> float:
    return max((group.peak_lr or 0 for group in steps[-1][0].optimizer.groups), default=0)


def rate_may_rise(steps: Steps) -> bool:
    """Tell whether a learning rate is rising beyond any known peak, or is held below the one that it began with."""
    last = steps[-1][0]
    previous = steps[-2][0] if len(steps) > 1 else last
    for before, now in zip(previous.optimizer.groups, last.optimizer.groups, strict=False):
        peak = now.peak_lr or 0
        if peak > (before.peak_lr or 0) or peak < (now.first_lr or 0):
            return True
    return False


def biases_so_far(steps: Steps) -> dict[str | None, Bias]:
    """Return the bias of stochastic rounding over these steps: of each weight and, under None, of them all."""
    biases: dict[str | None, Bias] = {}
    for records in steps:
        for name, bias in records[0].update.biases.items():
            for key in (name, None):
                biases[key] = biases.get(key, Bias()) + bias
    return biases
