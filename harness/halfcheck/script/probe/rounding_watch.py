"""Joins what the recorder keeps for the sake of a profile: the site of each operator, lineages and moving averages."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from halfcheck.script.probe.averages import AverageWatcher
from halfcheck.script.probe.lineages import Lineages

PROFILE = "HALFCHECK_RUN_PROFILE"


def is_profiling() -> bool:
    """Tell whether the command is `halfcheck profile`, and not `run`."""
    return bool(os.environ.get(PROFILE))


class RoundingWatch:
    """Runs the operators that read nothing which is taped."""

    def __init__(self, is_weight: Callable[[torch.Tensor], bool]) -> None:
        self.lineages: Lineages | None = Lineages()
        """None once the judge will ask for no more places. From then on, operators get no site either."""
        self.averages = AverageWatcher(is_weight)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        shadows = self.averages.before(func, args, kwargs)
        result = self.lineages.run(func, args, kwargs, tensors) if self.lineages else func(*args, **kwargs)
        if any(shadows):
            self.averages.after(shadows, args, result)
        return result
