"""Runs halfcheck as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from tests.support.paths import ROOT, STRATEGIES

HALFCHECK = [sys.executable, "-m", "halfcheck"]
EMULATED = [sys.executable, ROOT / "ci" / "emulate-cuda"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO_RANKS = [*TORCHRUN, "--standalone", "--nproc-per-node", "2", "-m", "pytest", str(ROOT / "harness")]


@dataclass
class Result:
    code: int
    output: str
    cases: dict

    def text(self, case):
        return "\n".join(finding["text"] for finding in self.cases[case]["findings"])


def users_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}


def start(folder, *arguments, command=HALFCHECK, env=None, **more):
    folder.mkdir(exist_ok=True)
    own_cache = ["-o", f"cache_dir={folder / 'cache'}"]
    return subprocess.Popen(
        [*command, "--device", "cpu", "--report", str(folder / "report"), *own_cache, *map(str, arguments)],
        cwd=folder,
        env=users_environment() | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **more,
    )


def finish(process, folder):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    report = folder / "report" / "report.json"
    cases = json.loads(report.read_text())["cases"] if report.exists() else []
    return Result(process.returncode, output, {case["id"]: case for case in cases})


def run(folder, *arguments, **more):
    return finish(start(folder, *arguments, **more), folder)


def wait_until(condition):
    """Return the first result of the condition that is true."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def only(*scenarios):
    return ["-k", " or ".join(f"[{name}-" for name in scenarios)]


def strategies(file, *names):
    return ["--strategy", ",".join(f"{STRATEGIES / file}:{name}" for name in names)]


def run_script(folder, *arguments, command=HALFCHECK, env=None):
    """Judge a script. In the result, the one case stands under "script", and the output is on one line."""
    line = [*command, "run", "--report", folder / "report", *arguments]
    process = subprocess.Popen(
        line,
        cwd=folder,
        env=users_environment() | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    result = finish(process, folder)
    cases = dict(zip(["script"], result.cases.values(), strict=False))
    return Result(result.code, " ".join(result.output.split()), cases)


def signatures(result):
    return {name for finding in result.cases["script"]["findings"] for name in finding["signature"]}
