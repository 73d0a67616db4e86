"""Runs each pair of pairs.toml and upstream.toml under `halfcheck run`, and checks what `halfcheck diff` says of it."""

import argparse
import fnmatch
import os
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import halfcheck
from pairs import HERE, PAIRS, UPSTREAM, Pair

install = runpy.run_path(str(HERE.parent / "regressions" / "old_releases.py"))["install"]
ROWS = PAIRS | UPSTREAM


def compare(pair: Pair, seed: int) -> tuple[bool, str]:
    """Return whether each run passed by itself and their comparison is as expected, and a line about it."""
    with tempfile.TemporaryDirectory() as folder:
        for report, arguments in pair.commands().items():
            releases = [*pair.releases, *(pair.first_releases if report == "one" else ())]
            path = [*(str(install(*release.split("=="))) for release in releases), os.environ.get("PYTHONPATH", "")]
            env = os.environ | {"SEED": str(seed), "PYTHONPATH": os.pathsep.join(filter(None, path))}
            command = [sys.executable, "-m", "halfcheck", "run", *arguments]
            done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                return False, f"run {report} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        result = halfcheck.diff_runs(Path(folder, "one"), Path(folder, "two"))
    if not pair.is_met_by(result):
        return False, f"\n{result.text}"
    if result.verdict == "agree":
        return True, "bit for bit" if result.bit_for_bit else f"a factor of {result.sensitivity:.3%} would have shown"
    return True, f"step {result.step}, {result.stage}, {result.cause}" if result.stage else str(result.cause)


def check(name: str, seed: int) -> bool:
    is_right, words = compare(ROWS[name], seed)
    print(f"{'right' if is_right else 'WRONG'}  {name}, seed {seed}: {ROWS[name].kind}: {words}\n", end="", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="the rows to run; a name may hold * (default: all)")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="for the pairs that agree (default: 3)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N pairs at a time")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth row")
    options = parser.parse_args()
    names = list(dict.fromkeys(name for each in options.names for name in fnmatch.filter(ROWS, each)))
    if not names:
        parser.error(f"no row has such a name; the rows are {', '.join(ROWS)}")
    cases = [
        (name, seed)
        for name in names[:: options.every]
        for seed in range(options.seeds if name in PAIRS and ROWS[name].kind == "agree" else 1)
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(check, *zip(*cases, strict=True)))
    kinds = [("upstream, " if name in UPSTREAM else "") + ROWS[name].kind for name, _ in cases]
    right = Counter(kind for kind, is_right in zip(kinds, results, strict=True) if is_right)
    for kind, count in Counter(kinds).items():
        print(f"{kind}: {right[kind]} of {count}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
