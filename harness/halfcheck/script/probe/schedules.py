"""Finds out where a script's learning rate will peak and end, by stepping a copy of its scheduler."""

import copy
import itertools
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from halfcheck import torch_internals
from halfcheck.record.loop import RateCourse
from halfcheck.script.probe.patcher import Call

# How far a schedule is followed. A formula is some fifty times as fast as a scheduler's own step.
HORIZON, FORMULA_HORIZON = 20_000, 1_000_000
FIRST_RATES = 1024


class Schedulers:
    """The script's schedulers that derive from torch's."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Any] = weakref.WeakSet()

    def create(self, original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._all.add(scheduler)

    def of(self, optimizer: Optimizer) -> LRScheduler | None:
        """Return the scheduler that sets an optimizer's rates, if it has just one."""
        own = [each for each in self._all if each.optimizer.param_groups is optimizer.param_groups]
        inner = [each for outer in own for each in torch_internals.inner_schedulers(outer)]
        outermost = [each for each in own if each not in inner]
        return outermost[0] if len(outermost) == 1 else None


def course_of(scheduler: LRScheduler) -> RateCourse | None:
    """Follow the schedule until its rate has fallen to zero or rises again. None if it cannot be stepped ahead."""
    groups = scheduler.optimizer.param_groups
    index = max(range(len(groups)), key=lambda at: float(groups[at].get("initial_lr", groups[at]["lr"])))
    start = scheduler.last_epoch
    horizon = FORMULA_HORIZON if type(scheduler) is LambdaLR else HORIZON
    first_rates: list[float] = []
    peak = end = (start, float(groups[index]["lr"]))
    rises_again = False
    # A scheduler may raise beyond its last step, or need the measurements of a real run.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for position, rate in enumerate(itertools.islice(_rates(scheduler, index), horizon), start):
            if len(first_rates) < FIRST_RATES:
                first_rates.append(rate)
            has_fallen = end[1] < peak[1]
            if rate < end[1]:
                end = (position, max(rate, 0.0))
            elif rate > end[1] and not has_fallen:
                peak = end = (position, rate)
            elif rate > end[1]:
                rises_again = True
                break
            if end[1] <= 0 < peak[1]:
                break
    return RateCourse(first_rates, peak, end, rises_again, start + horizon) if len(first_rates) > 1 else None


def _rates(scheduler: Any, index: int) -> Iterator[float]:
    """Yield one group's rate at the scheduler's present position, and at each later one."""
    if type(scheduler) is LambdaLR:
        base, formula = float(scheduler.base_lrs[index]), scheduler.lr_lambdas[index]
        yield from (base * formula(position) for position in itertools.count(scheduler.last_epoch))
    stand_in = object.__new__(Optimizer)
    stand_in.param_groups = [copy.deepcopy(group | {"params": []}) for group in scheduler.optimizer.param_groups]
    twin = _copy_onto(scheduler, stand_in)
    while True:
        yield float(stand_in.param_groups[index]["lr"])
        twin.step()


def _copy_onto(scheduler: Any, optimizer: Optimizer) -> Any:
    """Return a scheduler's copy. A deep one could hold the whole model, through a formula that is its method."""
    if any(isinstance(value, LRScheduler) for value in vars(scheduler).values()):
        raise NotImplementedError("stepping the copy would step a scheduler of the script's")
    twin = object.__new__(type(scheduler))
    vars(twin).update({name: copy.copy(x) if isinstance(x, list | dict) else x for name, x in vars(scheduler).items()})
    twin.optimizer = optimizer
    if inner := torch_internals.inner_schedulers(scheduler):
        torch_internals.set_inner_schedulers(twin, [_copy_onto(each, optimizer) for each in inner])
    return twin
