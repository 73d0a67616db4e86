"""Says how far the judging of a script has come."""

import sys
import time

from halfcheck.words import duration

LOG_INTERVAL = 10.0  # seconds between two lines, where the output is no terminal
CLEAR_TO_END_OF_LINE = "\033[K"


class Progress:
    def __init__(self) -> None:
        self._last_line = time.monotonic()
        self._first_step = 0.0

    def step(self, done: int, left: int) -> None:
        """Announce the next step. `left` counts that step and those that are sure to follow it."""
        text = f"judging step {done + 1} of {done + left}"
        if done == 0:
            self._first_step = time.monotonic()
        else:
            seconds_per_step = (time.monotonic() - self._first_step) / done
            text += f", about {duration(seconds_per_step * left)} left"
        self.show(text)

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"halfcheck: {text}{CLEAR_TO_END_OF_LINE}", end="\r", file=sys.stderr, flush=True)
        elif time.monotonic() - self._last_line > LOG_INTERVAL:
            self._last_line = time.monotonic()
            print(f"halfcheck: {text}", file=sys.stderr, flush=True)
