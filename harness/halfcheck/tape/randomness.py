"""Makes the random draws of a forward pass repeatable, so that ranks and reference see the same dropout masks."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from halfcheck import torch_internals

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NUMPY = np.random.MT19937(0)  # swapping this in is far faster than copying the global state out and back


@contextmanager
def seeded(seed: int, own: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the global generators and the workload's `own`. The global ones are put back, as a stack may use them."""
    generators = _torch_generators()
    torch_states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_generator = _swap_numpy(_NUMPY)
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
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        _swap_numpy(numpy_generator)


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
    if inductor := torch_internals.inductor_config():  # it is loaded by the time that anything is compiled
        inductor.fallback_random = True


def snapshot() -> Any:
    """Return the states of the global generators of torch, Python and NumPy."""
    return [each.get_state() for each in _torch_generators()], random.getstate(), np.random.get_state()


def _set(state: Any) -> None:
    torch_states, python_state, numpy_state = state
    for generator, torch_state in zip(_torch_generators(), torch_states, strict=False):
        generator.set_state(torch_state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def _swap_numpy(generator: np.random.BitGenerator) -> np.random.BitGenerator:
    before = np.random.mtrand.get_bit_generator()
    np.random.mtrand.set_bit_generator(generator)
    return before


def _torch_generators() -> tuple[torch.Generator, ...]:
    if torch.cuda.is_initialized():
        return (torch.default_generator, *torch.cuda.default_generators)
    return (torch.default_generator,)
