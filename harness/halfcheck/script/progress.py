"""Says how far the judging of a script has come."""

import sys
import time

from halfcheck.words import duration

QUIET = 10.0  # seconds between two lines in a log


class Progress:
    def __init__(self) -> None:
        self._last_line = time.monotonic()
        self._first_step: float | None = None

    def step(self, done: int, left: int) -> None:
        """Announce the next step, of which at least `left` are to come with it."""
        self._first_step = self._first_step or time.monotonic()
        each = (time.monotonic() - self._first_step) / max(done, 1)
        self.show(f"judging step {done + 1} of {done + left}" + f", about {duration(each * left)} left" * (done > 0))

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"halfcheck: {text}\033[K", end="\r", file=sys.stderr, flush=True)
        elif time.monotonic() - self._last_line > QUIET:
            self._last_line = time.monotonic()
            print(f"halfcheck: {text}", file=sys.stderr, flush=True)
