"""Judges the correct scripts in scripts/ over several seeds, and times them watched and unwatched.

A warning counts as a false alarm.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SCRIPTS = sorted(Path(__file__).resolve().with_name("scripts").glob("*.py"))
JUDGED_STEPS = 4
LEAST_JUDGED = 0.9


class Run(NamedTuple):
    seconds: float
    exit_code: int
    output: str


def run_python(arguments: list[object]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
        return Run(time.monotonic() - start, done.returncode, done.stdout + done.stderr)


def needs_two_ranks(script: Path) -> bool:
    return script.stem.endswith("_2ranks")


def run_watched(script: Path, seed: int) -> Run:
    ranks = ["--world-size=2"] if needs_two_ranks(script) else []
    run = run_python(["-m", "halfcheck", "run", "--strict", *ranks, script, seed, 100])
    text = f"{script.stem}, seed {seed}: exit {run.exit_code}, {run.seconds:.1f} s\n"
    if run.exit_code:
        text += run.output
    print(text, end="", flush=True)  # one write, so that runs that end together do not mix
    return run


def run_unwatched(script: Path, seed: int) -> Run:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if needs_two_ranks(script) else []
    run = run_python([*torchrun, script, seed, JUDGED_STEPS])
    if run.exit_code:
        sys.exit(f"{script.name} fails unwatched:\n{run.output}")
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--untimed", action="store_true")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run one in N of the scripts")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N at a time; above 1, nothing is timed")
    options = parser.parse_args()
    if min(options.every, options.jobs) < 1:
        parser.error("--every and --jobs take a positive number")
    scripts = SCRIPTS[:: options.every]
    timed = options.jobs == 1 and not options.untimed
    slowdowns = {}

    def judge(script: Path, seed: int) -> int:
        watched = run_watched(script, seed)
        if timed and seed == options.seeds[0]:
            slowdowns[script.stem] = watched.seconds / run_unwatched(script, seed).seconds
        return watched.exit_code

    runs = [(script, seed) for seed in options.seeds for script in scripts]
    with ThreadPoolExecutor(options.jobs) as pool:
        codes = Counter(pool.map(lambda run: judge(*run), runs))
    print(f"{len(runs)} runs of {len(scripts)} scripts: {codes[1]} false alarms, {codes[0] + codes[1]} judged")
    if slowdowns:
        median = statistics.median(slowdowns.values())
        worst = max(slowdowns, key=slowdowns.get)
        print(f"watched over unwatched: median {median:.1f}x, {worst} {slowdowns[worst]:.1f}x")
    return int(codes[1] > 0 or codes[0] < LEAST_JUDGED * len(runs))


if __name__ == "__main__":
    sys.exit(main())
