"""Times the suite on deepspeed_zero2 against an earlier commit, on the cases that this had, in alternating runs."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE, PAIRS = "d48c327", 3


def suite(tree: Path, *arguments: str) -> tuple[float, str]:
    path = os.pathsep.join(str(tree / each) for each in ("harness", "strategies"))
    command = [sys.executable, "-m", "pytest", "harness", "--strategy=deepspeed_zero2", "--device=cpu", *arguments]
    start = time.monotonic()
    done = subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - start, done.stdout


def main(commit: str = RELEASE, pairs: str = str(PAIRS)) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "x"], cwd=(old := Path(folder)), input=archive, check=True)
        theirs, ours = (re.findall(r"\[\S+\]$", suite(x, "--collect-only", "-q")[1], re.M) for x in (old, ROOT))
        same = ["-k", " or ".join(theirs)]
        ratios = []
        for _ in range(int(pairs)):
            before, now = suite(old, *same)[0], suite(ROOT, *same)[0]
            ratios.append(before / now)
            print(
                f"{len({*theirs} & {*ours})} of {len(theirs)} cases: {before:.1f} s then, {now:.1f} s now", flush=True
            )
    print(
        f"{statistics.median(ratios):.2f}x as fast in the median, and {min(ratios):.2f}x to {max(ratios):.2f}x in all"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
