"""Counts the steps that go by without being judged: those of `--skip`, and those that began before the taping did."""

import os

SKIP = "HALFCHECK_RUN_SKIP"
# Two optimizers may each step once on a forward pass that they share.
MOST_EXCUSES = 2


class UnwatchedSteps:
    def __init__(self) -> None:
        self._gone = 0
        self._excuses = 0
        self._is_excused = False

    @property
    def to_skip(self) -> int:
        """The steps of `--skip` that are still to come."""
        return max(0, int(os.environ.get(SKIP, 0)) - self._gone)

    def taping_began_late(self) -> None:
        """Note that the script was training already when the taping began."""
        self._excuses = MOST_EXCUSES + 1

    def excuse_step(self) -> bool:
        """Leave the coming step unjudged, if it can have begun before the taping did. Return whether it can."""
        self._is_excused = self._excuses > 0
        return self._is_excused

    def let_go(self) -> bool:
        """Count a step that has been taken, and tell whether it goes by unjudged."""
        is_unjudged = self._is_excused or self.to_skip > 0
        self._gone += 1
        self._excuses -= 1
        self._is_excused = False
        return is_unjudged
