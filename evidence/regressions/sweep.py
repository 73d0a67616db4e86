"""Runs the suite on earlier releases of a framework, and prints the faults that each one has.

Run it as `ci/venv python evidence/regressions/sweep.py PACKAGE VERSION... [-- OPTIONS]`.
The options, such as `-m pairs`, go to halfcheck, and the reports to build/releases/reports.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

from halfcheck.report import pairs
from halfcheck.report.document import Report
from halfcheck.words import some
from old_releases import RELEASES, InstallFailed, install

STRATEGIES = {
    "deepspeed": "deepspeed_zero0,deepspeed_zero2,deepspeed_zero3",
    "transformers": "hf_trainer",
    "accelerate": "accelerate,accelerate_deepspeed_zero2",
    "lightning": "lightning_amp,lightning_manual,fabric_amp,lightning_bf16_true",
}
# These would compile DeepSpeed's kernels for each release, or take 200 steps.
DEFAULTS = ["--device=cpu", "--case-timeout=20", "-k", "not own_adam and not drift"]


def run(package: str, version: str, options: list[str]) -> bool:
    folder = RELEASES / "reports" / f"{package}-{version}"
    (folder / "report.json").unlink(missing_ok=True)
    chosen = [] if any(each.startswith("--strategy") for each in options) else ["--strategy", STRATEGIES[package]]
    env = os.environ | {"PYTHONPATH": str(install(package, version))}
    command = [sys.executable, "-m", "halfcheck", *chosen, *DEFAULTS, *options, "--report", str(folder)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        print(f"{package} {version}: no verdict\n{done.stdout}{done.stderr}", flush=True)
        return False
    print(f"{package} {version}:", *summary(json.loads((folder / "report.json").read_text())), sep="\n  ", flush=True)
    return True


def summary(report: Report) -> Iterator[str]:
    """Yield a line for each fault: by its signature in a scenario, and by its fewest values in a combination."""
    cases, faults = report["cases"], defaultdict(list)
    known = sorted({issue for case in cases for issue in case["known"]})
    yield f"{len(cases)} cases. Known issues: {', '.join(known) or 'none'}"
    yield from pairs.shares(report)
    for case in cases:
        if case["status"] == "skipped" or (case["status"] == "failed" and "shrunk" not in case):
            new = next((each for each in case["findings"] if not each["known"]), None)
            fault = f"{new['check']}:{'+'.join(new['signature'])}" if new else (case["reason"] or "")[:80]
            faults[fault].append(case["id"])
    for fault, ids in faults.items():
        yield f"{fault} in {len(ids)}: {some(ids, 6)}"
    for sentence, _ in pairs.faults(report):
        yield sentence


def main(words: list[str]) -> int:
    at = words.index("--") if "--" in words else len(words)
    if at < 2 or words[0] not in STRATEGIES:
        sys.exit(f"usage: evidence/regressions/sweep.py {'|'.join(STRATEGIES)} VERSION... [-- OPTIONS]")
    return int(not all([run(words[0], version, words[at + 1 :]) for version in words[1:at]]))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except InstallFailed as error:
        sys.exit(str(error))
