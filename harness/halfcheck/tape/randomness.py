"""Makes the random draws of a forward pass repeatable, so that ranks and reference see the same dropout masks."""

import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.tape.modes import NoticingDraws

TORCH, PYTHON, NUMPY = "torch", "python", "numpy"
GPUS = "gpus"  # those among torch's generators that belong to a GPU
State = dict[str, Any]  # of some or all of those global generators
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
OTHER_RECURRENT_KERNEL = (
    "recurrent layers with dropout under cuDNN, which keeps its masks to itself: they ran in torch's own operators"
)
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
def restored(state: State | None = None) -> Iterator[None]:
    """Draw from `state`, and leave the generators that it has as they were. Without one, that is all global ones."""
    before = snapshot()
    if state is not None:
        set_state(state)
    try:
        yield
    finally:
        set_state({name: before[name] for name in (before if state is None else state)})


def rewinding(device: torch.device) -> AbstractContextManager[None]:
    """Return a context whose draws on this device are taken back at its end."""
    return restored(state_for(device))


@contextmanager
def undisturbed() -> Iterator[None]:
    """Take back this thread's draws, but never rewind a generator for the draws of another thread alone."""
    before = snapshot()
    others = [
        thread
        for thread in threading.enumerate()
        if thread not in (threading.current_thread(), threading.main_thread())
    ]
    try:
        with NoticingDraws() as draws:
            yield
    finally:
        # The draws of Python and NumPy cannot be told apart by thread.
        own = [TORCH] if draws.has_drawn else []
        set_state({name: before[name] for name in (own if others else before)})


def drawn_from(before: State, torch_has_drawn: bool) -> State:
    """Return the part of a snapshot that belongs to the generators which have been drawn from since."""
    now = snapshot()
    moved = [name for name in (PYTHON, NUMPY) if pickle.dumps(now[name]) != pickle.dumps(before[name])]
    if torch_has_drawn:
        moved.append(TORCH)
    elif not all(map(torch.equal, now[GPUS], before[GPUS])):  # an extension's kernel draws without any operator
        moved.append(GPUS)
    return {name: before[name] for name in moved}


def drops_inside(module: nn.Module) -> bool:
    """Tell whether cuDNN would draw this module's dropout masks in training, from a generator of its own."""
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def keep_draws_when_compiling() -> None:
    """Make `torch.compile` draw what eager code draws. By default it has a generator of its own."""
    if inductor := torch_internals.inductor_config():  # it is loaded by the time that anything is compiled
        inductor.fallback_random = True


def snapshot() -> State:
    """Return the states of the global generators of torch, Python and NumPy."""
    torch_states = [each.get_state() for each in _torch_generators()]
    return {TORCH: torch_states, GPUS: torch_states[1:], PYTHON: random.getstate(), NUMPY: np.random.get_state()}


def state_for(device: torch.device) -> State:
    """Return what decides the draws on a device. A GPU's leaves out the CPU, where other threads may be drawing."""
    name = GPUS if device.type == "cuda" else TORCH
    return {name: snapshot()[name]}


def set_state(state: State) -> None:
    for generator, own in zip(_torch_generators(), state.get(TORCH, ()), strict=False):
        generator.set_state(own)
    for generator, own in zip(_torch_generators()[1:], state.get(GPUS, ()), strict=False):
        generator.set_state(own)
    if PYTHON in state:
        random.setstate(state[PYTHON])
    if NUMPY in state:
        np.random.set_state(state[NUMPY])


def _swap_numpy(generator: np.random.BitGenerator) -> np.random.BitGenerator:
    before = np.random.mtrand.get_bit_generator()
    np.random.mtrand.set_bit_generator(generator)
    return before


def _torch_generators() -> tuple[torch.Generator, ...]:
    if torch.cuda.is_initialized():
        return (torch.default_generator, *torch.cuda.default_generators)
    return (torch.default_generator,)
