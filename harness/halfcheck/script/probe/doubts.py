"""Keeps what may legitimately have altered gradients, each with the weights that it can have touched."""

from collections.abc import Collection, Iterable
from typing import Any

from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.shards import Weight, weights_of


class Doubts:
    """A gradient that differs from the replayed one is not judged if a doubt covers its weight."""

    def __init__(self, frameworks: Frameworks) -> None:
        self._frameworks = frameworks
        self._on_all: set[str] = set()
        self._on_some: dict[str, set[Weight]] = {}

    def cover_all(self, reason: str) -> None:
        self._on_all.add(reason)

    def cover(self, reason: str, weights: Iterable[Weight]) -> None:
        self._on_some.setdefault(reason, set()).update(weights)

    def cover_behind(self, reason: str, node: Any) -> None:
        """Cover the weights whose gradient flows through a node of autograd's graph."""
        if node is None:
            self.cover_all(reason)
            return
        seen, pending = {node}, [node]
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                self.cover(reason, weights_of(self._frameworks.shards(node.variable)))
            earlier = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= earlier
            pending += earlier

    def among(self, weights: Collection[Weight]) -> dict[str, set[Weight]]:
        """Return each doubt that covers some of these weights, with those."""
        covered = {reason: each.intersection(weights) for reason, each in self._on_some.items()}
        covered |= {reason: set(weights) for reason in self._on_all}
        return {reason: each for reason, each in covered.items() if each}
