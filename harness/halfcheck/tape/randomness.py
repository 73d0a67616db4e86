"""Makes the random draws of a forward pass repeatable, so that ranks and reference see the same dropout masks."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NUMPY = np.random.MT19937(0)  # swapping this in is far faster than copying the global state out and back


@contextmanager
def seeded(seed: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the global generators and the workload's `own`. The global ones are put back, as a stack may use them."""
    generators = _torch_generators()
    states, python, numpy = [each.get_state() for each in generators], random.getstate(), _swap_numpy(_NUMPY)
    random.seed(seed)
    np.random.seed(seed)
    for generator in (*generators, *own):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        _swap_numpy(numpy)


@contextmanager
def restored(state: Any = None) -> Iterator[None]:
    """Draw from `state`, if one is given, and leave the global generators as they were."""
    before = snapshot()
    if state is not None:
        _set(state)
    try:
        yield
    finally:
        _set(before)


def keep_draws_when_compiling() -> None:
    """Make `torch.compile` draw what eager code draws. By default it has a generator of its own."""
    if inductor := sys.modules.get("torch._inductor.config"):  # it is loaded by the time that anything is compiled
        inductor.fallback_random = True  # type: ignore[attr-defined]


def snapshot() -> Any:
    return [each.get_state() for each in _torch_generators()], random.getstate(), np.random.get_state()


def _set(state: Any) -> None:
    for generator, value in zip(_torch_generators(), state[0], strict=False):
        generator.set_state(value)
    random.setstate(state[1])
    np.random.set_state(state[2])


def _swap_numpy(generator: np.random.BitGenerator) -> np.random.BitGenerator:
    before = np.random.mtrand.get_bit_generator()
    np.random.mtrand.set_bit_generator(generator)
    return before


def _torch_generators() -> tuple[torch.Generator, ...]:
    return (torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ()))
