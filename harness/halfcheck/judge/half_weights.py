"""What rounding does, over several steps, to the updates of weights that have no fp32 masters."""

from halfcheck.optimizers.rounding import Bias
from halfcheck.record.step import StepRecord

Steps = list[list[StepRecord]]  # of one optimizer, by step and rank


def swallowed(steps: Steps) -> float | None:
    """Return the share of the update, by its summed size, that is too small to change a half weight."""
    # On the first step it does not show yet whether the learning rate is rising.
    later = [record for records in steps[1:] or steps for record in records]
    # A weight that starts at zero, as LoRA's second matrix does, takes every update until it has grown.
    taken = (record for records in steps for record in records if not record.update.skipped)
    grown = next((set(record.update.lost_to_rounding) for record in taken), set())
    sizes = [size for record in later for name, size in record.update.lost_to_rounding.items() if name in grown]
    due = sum(total for total, _ in sizes)
    return sum(lost for _, lost in sizes) / due if due else None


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
