"""Checksums whatever an optimizer keeps beside its moments, so that it can be compared between ranks and runs.

A checksum goes by values and not by types, since a checkpoint may turn a number into a tensor, or a tuple into a list.
"""

import enum
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from halfcheck import torch_internals
from halfcheck.tensors import store
from halfcheck.tensors.values import digest

# The first two say which weights a group holds. The learning rate has checks of its own.
UNCOMPARED_IN_GROUPS = ("params", "param_names", "lr")


class Unreadable(Exception):
    """An entry holds an object whose value halfcheck does not know how to read."""


def shared_entries(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[tuple[str, Any]]:
    """Yield the label and the value of all that these optimizers keep for no single parameter."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    for index, group in enumerate(groups):
        for key, value in group.items():
            if key not in UNCOMPARED_IN_GROUPS:
                yield f"param_groups[{index}][{key!r}]", value
    for index, optimizer in enumerate(optimizers):
        owner = f" of optimizer {index}" if index else ""
        for name, value in optimizer.state.items():
            if isinstance(name, str):
                yield f"state[{name!r}]{owner}", value


def checksum(value: Any) -> int:
    """Return a checksum of an entry, or raise `Unreadable`."""
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biufc":
        return _of_tensor(torch.tensor(value))
    if isinstance(value, bool | int | float):
        return _of_tensor(torch.tensor(float(value), dtype=torch.float64, device="cpu"))
    if isinstance(value, torch.Generator):
        return _of_tensor(value.get_state())
    if isinstance(value, Mapping):
        return _of_text(sorted((checksum(key), checksum(item)) for key, item in value.items()))
    if isinstance(value, list | tuple | deque):
        return _of_text([checksum(item) for item in value])
    if isinstance(value, str | bytes | enum.Enum | torch.dtype | None):
        return _of_text(value)
    raise Unreadable


def _of_text(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _of_tensor(tensor: torch.Tensor) -> int:
    if torch_internals.is_dtensor(tensor):  # this rank has only its own part, which is meant to differ
        raise Unreadable
    if (inner := torch_internals.inner_tensors(tensor)) is not None:
        return checksum(inner)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return _of_text([digest(part.to(wide)) for part in store.parts(tensor.detach().to_dense())])
