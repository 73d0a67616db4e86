"""Times the suite on deepspeed_zero2 against a release, on the cases that this had, in alternating runs.

Both must give the same verdicts. It then shows where the processor's time goes, and so what the floor is.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

ROOT = Path(__file__).parents[2]
RELEASE, PAIRS = "123bf64", 3
STRATEGY = "deepspeed_zero2"


def unpack(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    # Installed beside the code, so that the release's own entry points are found first.
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target=site", "."]
    subprocess.run(install, cwd=folder, check=True)


def suite(tree: Path, *arguments: str) -> float:
    path = os.pathsep.join(str(tree / each) for each in ("harness", "strategies", "site"))
    command = [sys.executable, "-m", "pytest", "harness", f"--strategy={STRATEGY}", "--device=cpu", *arguments]
    start = time.monotonic()
    done = subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - start


def verdicts(folder: Path) -> dict[str, tuple[str, list[str]]]:
    cases = json.loads((folder / "report.json").read_text())["cases"]
    return {case["id"]: (case["status"], sorted(case["known"])) for case in cases}


def compare(old: Path, pairs: int) -> dict[str, tuple[str, list[str]]]:
    """Print the ratio of the times, and return the verdicts."""
    suite(old, f"--report={old / 'then'}")  # which also fills the caches
    then = verdicts(old / "then")
    same = ["-k", " or ".join(f"[{name}]" for name in then)]
    ratios = []
    for _ in range(pairs):
        before, now = (suite(tree, *same, f"--report={old / 'now'}") for tree in (old, ROOT))
        if verdicts(old / "now") != then:
            sys.exit("the cases or their verdicts differ from those of the release")
        ratios.append(before / now)
        print(f"{len(then)} cases with the same verdicts: {before:.1f} s then, {now:.1f} s now", flush=True)
    print(f"{statistics.median(ratios):.2f}x as fast in the median, from {min(ratios):.2f}x to {max(ratios):.2f}x")
    return then


def floor(ids: set[str]) -> None:
    """Print the processor's time by process, with the cases run one at a time, which costs the least."""
    with Session(Options(strategy=[STRATEGY], device="cpu")) as session:
        for case in session.collect():
            if case.id in ids:
                session.run(case)
        (template,) = (child.cpu_times() for child in psutil.Process().children())
    seconds = {
        "ranks": template.children_user + template.children_system,
        "template": template.user + template.system,
        "judge": time.process_time(),
    }
    cores = len(os.sched_getaffinity(0))
    print("processor time:", ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items()))
    print(f"on {cores} cores that are never idle: {sum(seconds.values()) / cores:.1f} s")
    print(f"with no judge at all: {(seconds['ranks'] + seconds['template']) / cores:.1f} s")


def main(commit: str = RELEASE, pairs: str = str(PAIRS)) -> None:
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, Path(folder))
        floor(set(compare(Path(folder), int(pairs))))


if __name__ == "__main__":
    main(*sys.argv[1:])
