"""Dispatch modes that notice random draws, and record and repeat the decisions inside a custom autograd function."""

from collections import defaultdict, deque
from typing import Any

import torch

from halfcheck.tape.schemas import schema_of
from halfcheck.torch_internals import COLLECTIVE_NAMESPACES, DispatchMode

Decisions = list[tuple[Any, torch.Tensor]]  # each operator, with its result


class Mode(DispatchMode):
    """The base of the harness's dispatch modes."""


class NoticingDraws(Mode):
    """Notices whether an operator of this thread draws random numbers."""

    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_drawn |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        return func(*args, **(kwargs or {}))


class Deciding(NoticingDraws):
    """Records the result of each rounding to integers and each comparison, or repeats the `earlier` results."""

    def __init__(self, earlier: Decisions | None = None) -> None:
        super().__init__()
        self.made: Decisions = []
        self.has_communicated = False
        self._earlier: dict[tuple[Any, torch.Size], deque[torch.Tensor]] = defaultdict(deque)
        for operator, result in earlier or ():
            self._earlier[operator, result.shape].append(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.has_communicated |= func.namespace in COLLECTIVE_NAMESPACES
        schema = schema_of(func)
        if schema.jumps or schema.compares:
            if earlier := self._earlier[func, result.shape]:
                result.copy_(earlier.popleft())
            self.made.append((func, result.clone()))
        return result
