"""The base of our dispatch modes, and the mode that keeps the decisions made inside a custom function."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfcheck.tape.schemas import schema_of

Decisions = list[tuple[Any, torch.Tensor]]  # each operator, with its result


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under our modes, and the guard against it costs seconds of imports


class Deciding(Mode):
    """Notes the result of each rounding to integers and each comparison. Given `earlier` ones, it repeats those."""

    def __init__(self, earlier: Decisions | None = None) -> None:
        super().__init__()
        self.made: Decisions = []
        self._earlier: dict[Any, deque[torch.Tensor]] = defaultdict(deque)
        for operator, result in earlier or ():
            self._earlier[operator, result.shape].append(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, schema = func(*args, **kwargs or {}), schema_of(func)
        if schema.jumps or schema.compares:
            if due := self._earlier[func, result.shape]:
                result.copy_(due.popleft())
            self.made.append((func, result.clone()))
        return result
