"""Any built-in strategy with one more fault, as `--strategy second_faults.py:STRATEGY__FAULT`.

Each fault is seeded through the job, so it works on every framework.
"""

import copy
import os
from dataclasses import replace

import torch

from halfcheck.suite.adapter import registry


def _gain(job, factor, when):
    """Multiply the loss of the steps whose number `when` accepts."""
    steps, first = job.steps, job.scenario.save_after if job.resuming else 0

    def changed():
        for number, batches in enumerate(steps(), first + 1):
            yield [batch | {"gain": batch["gain"] * (factor if when(number) else 1)} for batch in batches]

    job.steps = changed


def _state(job, change):
    """Change what is recorded: `change` takes the number of the step and its state."""
    record, numbers = job.record, iter(range(job.scenario.save_after if job.resuming else 0, 10**6))

    def changed(state):
        number = next(numbers)
        record(lambda: change(number, state()))

    job.record = changed


def _is_last(job, number):
    return number == job.scenario.steps and (job.resuming or job.scenario.save_after is None)


def nothing(job):
    pass


def dies_at_the_end(job):
    _state(job, lambda number, state: os._exit(9) if _is_last(job, number) and not job.rank else state)


def climbs_at_the_end(job):
    _gain(job, -1, lambda number: _is_last(job, number))


def ten_percent_off(job):
    _gain(job, 0.9, lambda _: True)


def raises_another_error(job):
    job.steps = lambda: {}[1]


def starts_halved(job):
    with torch.no_grad():
        for weight in job.model().parameters():
            weight.mul_(0.5)


def counts_twice(job):
    def change(_, state):
        counted = {name: dict(slots, step=slots["step"] + 1) for name, slots in state.optimizer.items()}
        return replace(state, optimizer=counted)

    _state(job, change)


def scale_jumps(job):
    """From the second step on, or from the moment of loading, the scale is reported 4 times as large."""

    def change(number, state):
        due = job.resuming if job.scenario.save_after else number >= 2
        return replace(state, scale=state.scale * 4) if due else state

    _state(job, change)


def rate_drops(job):
    _state(job, lambda number, state: replace(state, lrs=[lr / 3 for lr in state.lrs]) if number >= 2 else state)


def norm_is_wrong(job):
    _state(job, lambda _, state: replace(state, grad_norm=12345.0))


def __getattr__(name):
    base, separator, fault = name.partition("__")
    if not (base and separator):
        raise AttributeError(name)
    strategy = copy.copy(registry.registered()[base].load())

    class Seeded(type(strategy)):
        same_as = strategy.same_as or base
        offers_all = True

        def train(self, job):
            globals()[fault](job)
            super().train(job)

    strategy.__class__ = Seeded
    return strategy
