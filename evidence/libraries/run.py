"""Runs `halfcheck run` on the training loops of public libraries, at the releases that libraries.toml pins.

It fails on a false alarm, on a true fault that is missed, and on too many warnings or scripts without a verdict.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
OVERLAYS = HERE.parents[1] / "build" / "libraries"
PAGE = HERE.parents[1] / "docs" / "libraries.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", re.DOTALL)
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # the overlays are installed uncompiled, since little of them is imported
}

FALSE_ALARM, MISSED, WARNED, NO_VERDICT = "false alarm", "missed fault", "unexpected warning", "no verdict"
TOLERATED = {FALSE_ALARM: 0, MISSED: 0, WARNED: 1, NO_VERDICT: 2}


@dataclass(frozen=True)
class Script:
    """A row of the table. libraries.toml describes the fields."""

    library: str
    release: str
    overlays: dict[str, list[str]]
    name: str
    runs: str
    ranks: int = 1
    fault: str | None = None
    warning: str | None = None

    @property
    def path(self) -> Path:
        return HERE / "scripts" / f"{self.name}.py"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    problem: str | None = None


def load() -> list[Script]:
    listed = tomllib.loads((HERE / "libraries.toml").read_text())
    shared = listed.pop("shared")
    scripts = []
    for library, table in listed.items():
        pins = table.get("pins", [])
        release = dict(pin.split("==") for pin in pins).get(library) or metadata.version(library).partition("+")[0]
        overlays = {library: pins} if pins else {}
        overlays |= {f"shared-{name}": shared[name] for name in table.get("shared", [])}
        scripts += [Script(library, release, overlays, name, **row) for name, row in table["scripts"].items()]
    return scripts


def overlay(name: str) -> Path:
    # dill, with which datasets hashes its tables, tries to pickle by value any module that is outside site-packages.
    return OVERLAYS / name / "site-packages"


def install(name: str, pins: list[str]) -> None:
    """Fill an overlay folder with exactly these pins, unless it holds them already."""
    target = overlay(name)
    stamp, wanted = target / "pins.txt", "\n".join([sys.implementation.cache_tag, *pins])
    OVERLAYS.mkdir(parents=True, exist_ok=True)
    with FileLock(OVERLAYS / f"{name}.lock"):
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"installing {name}", file=sys.stderr)
        shutil.rmtree(target, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", str(target)]
        done = subprocess.run([*pip, *pins], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"cannot install {name}:\n{done.stderr}")
        stamp.write_text(wanted)


def python(script: Script, arguments: list[str], cwd: str) -> subprocess.CompletedProcess[str]:
    """Run python with the script's overlays. Its home is its cwd, because libraries write settings and caches there."""
    path = [*(str(overlay(name)) for name in script.overlays), os.environ.get("PYTHONPATH", "")]
    env = os.environ | ENVIRONMENT | {"HOME": cwd, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    command = [sys.executable, *arguments, str(script.path)]
    return subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def signatures(findings: list[dict]) -> list[str]:
    return sorted({word for finding in findings for word in finding["signature"]})


def quoted(words: list[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def classify(script: Script, exit_code: int, case: dict | None) -> Outcome:
    if case is None or exit_code not in (0, 1):
        return Outcome(NO_VERDICT, MISSED if script.fault else NO_VERDICT)
    faults, warnings = signatures(case["findings"]), signatures(case.get("warnings") or [])
    if exit_code == 1 and script.fault not in faults:
        return Outcome(f"{FALSE_ALARM}: {quoted(faults)}", FALSE_ALARM)
    if exit_code == 0 and script.fault:
        return Outcome(f"{MISSED}: `{script.fault}`", MISSED)
    verdict = f"true fault: `{script.fault}`" if script.fault else "passed"
    if warnings:
        verdict += f", with a warning: {quoted(warnings)}"
    return Outcome(verdict, WARNED if set(warnings) - {script.warning} else None)


def run(script: Script, watched: bool) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="halfcheck-library-") as cwd:
        if watched:
            report = Path(cwd, "halfcheck-report", "report.json")
            ranks = ["--world-size", str(script.ranks)] if script.ranks > 1 else []
            done = python(script, ["-m", "halfcheck", "run", *ranks, "--report", str(report.parent)], cwd)
            cases = json.loads(report.read_text())["cases"] if report.exists() else []
            outcome = classify(script, done.returncode, cases[0] if cases else None)
        else:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            done = python(script, [*torchrun, f"--nproc-per-node={script.ranks}"] if script.ranks > 1 else [], cwd)
            outcome = Outcome("crashed", "crash") if done.returncode else Outcome("ran")
    output = f" (exit {done.returncode})\n{done.stdout}" if outcome.problem else ""
    print(f"{script.name}: {outcome.verdict}{output}", flush=True)
    return outcome


def tabulate(scripts: list[Script], outcomes: list[Outcome]) -> str:
    lines = ["| Library | Release | What runs | Verdict |", "|---|---|---|---|"]
    for script, outcome in zip(scripts, outcomes, strict=True):
        lines.append(f"| {script.library} | {script.release} | {script.runs} | {outcome.verdict} |")
    return "\n".join(lines) + "\n"


def excesses(scripts: list[Script], outcomes: list[Outcome]) -> list[str]:
    """Name each kind of problem that more scripts have than is tolerated."""
    having: dict[str, list[str]] = {}
    for script, outcome in zip(scripts, outcomes, strict=True):
        if outcome.problem:
            having.setdefault(outcome.problem, []).append(script.name)
    return [f"{kind}: {', '.join(names)}" for kind, names in having.items() if len(names) > TOLERATED.get(kind, 0)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N scripts at a time")
    parser.add_argument("-k", action="append", metavar="NAME", help="only scripts or libraries with NAME in their name")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--unwatched", action="store_true", help="run the scripts to their end without halfcheck")
    mode.add_argument("--check", action="store_true", help="also fail if docs/libraries.md has another table")
    mode.add_argument("--write", action="store_true", help="rewrite the table in docs/libraries.md")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.check or options.write:
        if options.k:
            parser.error("--check and --write need the whole table, so they cannot go with -k")
        if not (PAGE.exists() and TABLE.search(PAGE.read_text())):
            parser.error(f"{PAGE} needs the lines <!-- table --> and <!-- end -->")
    scripts = [each for each in load() if any(k in each.name or k in each.library for k in options.k or [""])]
    if not scripts:
        parser.error(f"no script or library matches {' or '.join(options.k)}")

    for name, pins in {name: pins for script in scripts for name, pins in script.overlays.items()}.items():
        install(name, pins)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(lambda script: run(script, watched=not options.unwatched), scripts))

    table, failures = tabulate(scripts, outcomes), excesses(scripts, outcomes)
    print(f"\n{table}")
    if options.write:
        PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text(), count=1))
    if options.check and TABLE.findall(PAGE.read_text())[0].strip() != table.strip():
        failures.append("docs/libraries.md has another table; --write rewrites it")
    for failure in failures:
        print(f"FAILED: {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
