"""Time and memory of one pytest process over 1,000 cases."""

import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

CASES, EVERY = 1000, 100
COPIES = """\
from halfcheck_strategies.apex import O2
globals().update({f"copy{index}": O2() for index in range(100)})
"""


class Meter:
    done = 0

    def __init__(self) -> None:
        self.rows: list[str] = []

    def pytest_collection_finish(self) -> None:
        self.start = time.perf_counter()

    def pytest_runtest_logfinish(self) -> None:
        self.done += 1
        if self.done % EVERY == 0:
            process, elapsed = psutil.Process(), time.perf_counter() - self.start
            memory = process.memory_info().rss / 2**20
            self.rows.append(f"{self.done:5} cases {elapsed:6.1f} s {memory:6.1f} MiB {process.num_fds():3} open files")


def main() -> int:
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "copies.py")).write_text(COPIES)
        strategies = ",".join(f"{file}:copy{index}" for index in range(CASES // 10))
        five = " or ".join(f"[{name}-" for name in ("sgd", "adam", "inf", "accumulate_2", "clip_active"))
        suite = str(Path(__file__).parents[2] / "harness")
        code = pytest.main([suite, "-q", "--no-summary", "--device=cpu", "--strategy", strategies, "-k", five], [meter])
    print(*meter.rows, sep="\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
