"""Keeps track of which framework's promise holds for a backward pass, and notices when one that was due is missing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from halfcheck.spec.objective import Promise


@dataclass(eq=False)
class DuePromise:
    """A framework's training loop is running, so the framework has to make a promise before its optimizers step."""

    by: str
    optimizers: Callable[[], Iterable[Any]]
    was_made: bool = False


class Promises:
    """The promises whose contexts are open. `halfcheck.Watch` documents the two contexts."""

    def __init__(self) -> None:
        self._open: list[Promise] = []  # outermost first
        self._due: list[DuePromise] = []

    @contextmanager
    def promising(self, promise: Promise) -> Iterator[None]:
        outer = self._open
        self._open = [*outer, promise]
        try:
            yield
        finally:
            self._open = outer

    @contextmanager
    def expecting(self, by: str, optimizers: Callable[[], Iterable[Any]]) -> Iterator[None]:
        due = DuePromise(by, optimizers)
        self._due.append(due)
        try:
            yield
        finally:
            self._due.remove(due)

    def begin_backward_pass(self, started_by_framework: bool) -> Promise | None:
        """Note that a backward pass begins, and return the promise that holds for it.

        A promise is a framework's word on the factor that each loss gets, such as one over the number of
        micro-batches. The outermost framework decides that, as the Trainer does over Accelerate, but only for the
        passes that it starts itself. A promise with `any_caller` also covers a direct `loss.backward()`, and gives
        way to any other.
        """
        for due in self._due:
            if any(promise.by == due.by for promise in self._open):
                due.was_made = True
        for promise in self._open:
            if not promise.any_caller:
                return promise if started_by_framework else None
        return self._open[-1] if self._open else None

    def missing_for(self, optimizer: Optimizer) -> str | None:
        """Return the name of the framework that should have made a promise before this optimizer steps, if any."""
        for due in self._due:
            if not due.was_made and any(_is_or_wraps(candidate, optimizer) for candidate in due.optimizers()):
                return due.by
        return None


def _is_or_wraps(candidate: Any, optimizer: Optimizer) -> bool:
    """Tell whether an object is this optimizer, or a chain of frameworks' wrappers around it."""
    while candidate is not optimizer:
        inner = getattr(candidate, "optimizer", None)
        if inner is None or inner is candidate:
            return False
        candidate = inner
    return True
