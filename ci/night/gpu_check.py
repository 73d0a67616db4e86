"""The plan of ci/gpu-check, which is cut to fit the time that is left at the speed that it measures."""

import importlib.util
import sys
import time
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfcheck.errors import BadInput
from halfcheck.processes import devices
from night import results, scheduler, suite
from night.task import ROOT, Task, script

MARGIN = 0.6  # the share of the time left that the estimate may fill
CLOSING = 5.0  # seconds for the summary and the clean-up
THINNEST = 12
TITLE = "GPU check"
KERNEL_SCRIPTS = Path("evidence", "gpu")


def kernel_cases() -> dict[str, dict[str, Any]]:
    return tomllib.loads((ROOT / KERNEL_SCRIPTS / "cases.toml").read_text())


def kernel_tasks() -> Iterator[Task]:
    """Yield two runs of each script that uses a GPU's own kernels: as it is, and with a fault."""
    for name, case in kernel_cases().items():
        file, *arguments = case["command"].split()
        run, command = ["-m", "halfcheck", "run", "--steps=2"], [str(KERNEL_SCRIPTS / file), *arguments]
        lacks = [module for module in case.get("needs", []) if not importlib.util.find_spec(module)]
        right = Task(f"kernels-{name}", [*run, *command], case.get("cost", 10), 1, prints=case["says"], lacks=lacks)
        yield right
        fault = case.get("wrong", "--halve")
        yield replace(
            right,
            name=f"{right.name}-{'halved' if fault == '--halve' else 'wrong'}",
            arguments=[*run, "--no-provoke", *command, fault],
            exit_code=1,
            prints=case.get("finds", "FAULT gradient"),
        )


def plan(found: suite.Suite, every: int, output: Path, wanted: list[str]) -> list[Task]:
    """Return the tasks that have one of the `wanted` texts in their name, or all if there is no such text."""
    telling = [case for case in found.cases if suite.is_telling(case)]
    # Two ranks on one GPU talk through gloo, so only the single rank tries NCCL.
    alone = [case for case in telling if case.scenario.name == "growth" and case.strategy in suite.CORE[:4]]
    run, device, cases = ["-m", "halfcheck", "run", "examples/train.py"], f"--device={found.device}", 96 // every
    tasks = [
        Task("run-right", run, 15, ranks=1, prints=f"1 on {found.device}"),
        Task("run-wrong", [*run, "--clip-first"], 15, ranks=1, exit_code=1, prints="still scaled"),
        *(kernel_tasks() if found.device == "cuda" else ()),
        script("evidence/proofs/sensitivity.py", 35, device, "--every=4", ranks=2),
        script("evidence/proofs/false_alarms.py", 40 + cases, device, f"--cases={cases}", "--small", ranks=2),
        *suite.tasks(found.device, [("own", 1, alone), ("own", 2, telling)], every, output, []),
    ]
    chosen = [task for task in tasks if any(text in task.name for text in wanted or [""])]
    if not chosen:
        raise BadInput(f"no task on {found.device} has {' or '.join(wanted)} in its name")
    return chosen


def main(device: str, output: Path, deadline: float, workers: int, wanted: list[str]) -> int:
    results.claim(output, TITLE)
    print("Collecting the cases, and timing a few", flush=True)
    found = suite.survey(devices.choose(device), suite.CORE)
    gpus = devices.share(device, devices.gpu_count(), 0)
    workers = workers or scheduler.default_workers(len(gpus))
    left = deadline - time.time() - CLOSING
    every = 1
    tasks = plan(found, every, output, wanted)
    while every < THINNEST and results.estimate(tasks, found, workers) >= MARGIN * left:
        every += 1
        tasks = plan(found, every, output, wanted)
    facts = results.announce(tasks, found, workers)
    if device != "cuda":
        facts.append(f"Scripts left out, for want of a GPU: {', '.join(kernel_cases())}")
    if wanted:
        facts.append(f"Only the tasks with {' or '.join(wanted)} in their name")
    if every > 1:
        facts.append(f"Size: one in {every}, to fit the time")
    kept = results.Results(TITLE, output, tasks, facts)
    scheduler.Scheduler(gpus, workers, output, kept.add).run(tasks, time.monotonic() + left)
    return kept.close()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), sys.argv[5:]))
    except (BadInput, OSError) as error:
        sys.exit(f"ci/gpu-check: {error}")
