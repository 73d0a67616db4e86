"""The plan of ci/gpu-check, which is cut to fit the time that is left at the speed that it measures."""

import importlib.util
import sys
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.processes import devices
from night import results, scheduler, suite
from night.task import ROOT, Task, script

MARGIN = 0.6  # the share of the time left that the estimate may fill
CLOSING = 5.0  # seconds for the summary and the clean-up
THINNEST = 12
TITLE = "GPU check"
KERNEL_SCRIPTS = Path("evidence", "gpu")


def kernel_cases() -> dict[str, dict[str, str]]:
    return tomllib.loads((ROOT / KERNEL_SCRIPTS / "cases.toml").read_text())


def lacks_module(case: dict[str, str]) -> bool:
    return "needs" in case and not importlib.util.find_spec(case["needs"])


def kernel_tasks() -> Iterator[Task]:
    """Yield two runs of each script that uses a GPU's own kernels: as it is, and with one gradient halved."""
    for name, case in kernel_cases().items():
        if not lacks_module(case):
            file, *arguments = case["command"].split()
            run, command = ["-m", "halfcheck", "run", "--steps=2"], [str(KERNEL_SCRIPTS / file), *arguments]
            yield Task(f"kernels-{name}", [*run, *command], 10, ranks=1, prints=case["says"])
            halved = [*run, "--no-provoke", *command, "--halve"]
            yield Task(f"kernels-{name}-halved", halved, 10, ranks=1, exit_code=1, prints="FAULT gradient")


def plan(found: suite.Suite, every: int, output: Path) -> list[Task]:
    telling = [case for case in found.cases if suite.is_telling(case)]
    # Two ranks on one GPU talk through gloo, so only the single rank tries NCCL.
    alone = [case for case in telling if case.scenario.name == "growth" and case.strategy in suite.CORE[:4]]
    run, device, cases = ["-m", "halfcheck", "run", "examples/train.py"], f"--device={found.device}", 96 // every
    return [
        Task("run-right", run, 15, ranks=1, prints=f"1 on {found.device}"),
        Task("run-wrong", [*run, "--clip-first"], 15, ranks=1, exit_code=1, prints="still scaled"),
        *(kernel_tasks() if found.device == "cuda" else ()),
        script("evidence/proofs/sensitivity.py", 35, device, "--every=4", ranks=2),
        script("evidence/proofs/false_alarms.py", 40 + cases, device, f"--cases={cases}", "--small", ranks=2),
        *suite.tasks(found.device, [("own", 1, alone), ("own", 2, telling)], every, output, []),
    ]


def main(device: str, output: Path, deadline: float, workers: int) -> int:
    results.claim(output, TITLE)
    print("Collecting the cases, and timing a few", flush=True)
    found = suite.survey(devices.choose(device), suite.CORE)
    gpus = devices.share(device, devices.gpu_count(), 0)
    workers = workers or scheduler.default_workers(len(gpus))
    left = deadline - time.time() - CLOSING
    every = 1
    while every < THINNEST and results.estimate(plan(found, every, output), found, workers) >= MARGIN * left:
        every += 1
    tasks = plan(found, every, output)
    facts = results.announce(tasks, found, workers)
    if left_out := [name for name, case in kernel_cases().items() if lacks_module(case) or device != "cuda"]:
        facts.append(f"Scripts left out, for want of a GPU or of their library: {', '.join(left_out)}")
    if every > 1:
        facts.append(f"Size: one in {every}, to fit the time")
    kept = results.Results(TITLE, output, tasks, facts)
    scheduler.Scheduler(gpus, workers, output, kept.add).run(tasks, time.monotonic() + left)
    return kept.close()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])))
    except (BadInput, OSError) as error:
        sys.exit(f"ci/gpu-check: {error}")
