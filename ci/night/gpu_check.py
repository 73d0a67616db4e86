"""The plan of ci/gpu-check, which is cut to fit the time that is left at the speed that it measures."""

import sys
import time
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.processes import devices
from night import results, scheduler, suite
from night.task import Task, script

MARGIN = 0.6  # the share of the time left that the estimate may fill
CLOSING = 5.0  # seconds for the summary and the clean-up
THINNEST = 12
TITLE = "GPU check"


def plan(found: suite.Suite, every: int, output: Path) -> list[Task]:
    telling = [case for case in found.cases if suite.is_telling(case)]
    # Two ranks on one GPU talk through gloo, so only the single rank tries NCCL.
    alone = [case for case in telling if case.scenario.name == "growth" and case.strategy in suite.CORE[:4]]
    run, device, cases = ["-m", "halfcheck", "run", "examples/train.py"], f"--device={found.device}", 96 // every
    return [
        Task("run-right", run, 15, ranks=1, prints=f"1 on {found.device}"),
        Task("run-wrong", [*run, "--clip-first"], 15, ranks=1, exit_code=1, prints="still scaled"),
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
