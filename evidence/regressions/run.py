"""Checks that each row of regressions.toml fails on its bad release, for its reason, and passes on the good one.

The releases are installed beside the pinned ones, in build/releases.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from old_releases import InstallFailed, install

HERE = Path(__file__).resolve().parent


class Regression(NamedTuple):
    package: str
    reason: str
    bad: str = ""
    good: str = ""
    case: str = ""
    script: str = ""
    ranks: int = 0


class NoVerdict(Exception):
    """halfcheck neither passed nor failed the release that it was meant to judge."""


ROWS = tomllib.loads((HERE / "regressions.toml").read_text())
REGRESSIONS = {name: Regression(**row) for name, row in ROWS.items()}


def arguments(row: Regression, folder: str) -> list[str]:
    if row.script:
        ranks = [f"--world-size={row.ranks}"] if row.ranks else []
        return ["run", "--report", folder, *ranks, str(HERE / "scripts" / row.script)]
    scenario, strategy, precision = row.case.split("-")[:3]
    if scenario.startswith("with+"):
        selection = ["--combine", scenario, "--precision", precision]
    else:
        selection = ["--wide", "-k", f"[{row.case}]"]
    return ["--strategy", strategy, *selection, "--device=cpu", "--case-timeout=20", "--report", folder]


def judge(row: Regression, version: str) -> dict[str, Any]:
    """Return the row's case from halfcheck's report. An empty version stands for the pinned release."""
    env = dict(os.environ)
    if version:
        env["PYTHONPATH"] = str(install(row.package, version))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "halfcheck", *arguments(row, folder)]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
        path = Path(folder, "report.json")
        if done.returncode not in (0, 1) or not path.exists():
            release = f"{row.package} {version or '(pinned)'}"
            raise NoVerdict(f"no verdict on {release}, exit code {done.returncode}:\n{done.stdout}{done.stderr}")
        report = json.loads(path.read_text())
    if version and (found := report["environment"]["versions"][row.package]) != version:
        raise NoVerdict(f"{row.package} {found} ran in place of {version}")
    return report["cases"][0]


def check_bad_release(row: Regression) -> tuple[bool, str]:
    """Return whether the fault was found for the row's reason, and a line about it."""
    case = judge(row, row.bad)
    texts = [each["text"].partition("\n")[0] for each in case["findings"] if row.script or not each["known"]]
    reasons = [text for text in (texts if row.bad else case["known"]) if re.search(row.reason, text)]
    expected = "failed" if row.bad or row.script else "known"
    shown = reasons or texts or [case["reason"] or ""]
    return case["status"] == expected and bool(reasons), f"{row.package} {row.bad}: {case['status']} {shown[0]}"


def check_good_release(row: Regression) -> tuple[bool, str]:
    """Return whether the release with the fix passed, and a line about it."""
    case = judge(row, row.good)
    new = [finding["text"] for finding in case["findings"] if not finding["known"]]
    words = [f"{row.package} {row.good}: {case['status']}", *case["known"], *new, case["reason"] or ""]
    return case["status"] in ("passed", "known"), " ".join(words)


def check(name: str) -> bool:
    row = REGRESSIONS[name]
    results = []
    try:
        results.append(check_bad_release(row))
        if row.good:
            results.append(check_good_release(row))
    except (InstallFailed, NoVerdict) as error:
        results.append((False, str(error)))
    caught = all(as_expected for as_expected, _ in results)
    lines = [f"{'caught' if caught else 'MISSED'}  {name}: {row.case or row.script}\n"]
    lines += [f"  {line}\n" for _, line in results]
    print("".join(lines), end="", flush=True)  # one write, so that rows that end together do not mix
    return caught


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="the rows to run; a name may hold * (default: all)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N rows at a time")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs takes a positive number")
    if unknown := [each for each in options.names if not fnmatch.filter(REGRESSIONS, each)]:
        parser.error(f"unknown: {', '.join(unknown)}; the regressions are {', '.join(REGRESSIONS)}")
    names = list(dict.fromkeys(name for each in options.names for name in fnmatch.filter(REGRESSIONS, each)))
    with ThreadPoolExecutor(options.jobs) as pool:
        missed = [name for name, caught in zip(names, pool.map(check, names), strict=True) if not caught]
    if missed:
        print("Missed:", *missed)
    print(f"{len(names) - len(missed)} of {len(names)} regressions caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
