"""One 2-rank, 8-step ZeRO-2 case under our launcher and under torch's MultiProcessTestCase.

With --suite, also the whole deepspeed_zero2 suite with fork; with --spawn, that suite with spawn too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from functools import partial
from pathlib import Path

import floors
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

from halfcheck.processes.messages import RankContext
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Scenario
from halfcheck.suite import training
from halfcheck.suite.adapter import registry
from halfcheck.suite.catalog.scenarios import ADAM
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

SCENARIO = Scenario("benchmark", "", ADAM, "mlp", steps=8)
STRATEGY = "deepspeed_zero2"


class UnderTorch(MultiProcessTestCase):
    world_size = 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def test_case(self) -> None:
        os.environ.update(RANK=str(self.rank), LOCAL_RANK=str(self.rank), WORLD_SIZE="2")
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        source = registry.registered()[STRATEGY]
        case = Case(SCENARIO, STRATEGY, "fp16", source.load().policy("fp16"), 2, 0)
        training.train(source, case, None, RankContext(self.rank, torch.device("cpu"), "", lambda _: None))
        dist.barrier()
        dist.destroy_process_group()  # or else gloo's threads may abort the process as it ends


def under_torch() -> None:
    result = unittest.TestResult()
    UnderTorch("test_case").run(result)
    assert result.wasSuccessful() and result.testsRun == 1 and not result.skipped, result.errors + result.failures


def seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def whole_suite(isolation: str) -> tuple[float, list[dict[str, object]]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "halfcheck", "--strategy", STRATEGY, "--device=cpu", "--report", folder]
        taken = seconds(
            partial(subprocess.run, [*command, "--isolation", isolation], check=True, capture_output=True), 1
        )
        return taken, json.loads(Path(folder, "report.json").read_text())["cases"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="store_true")
    parser.add_argument("--spawn", action="store_true")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    theirs = seconds(under_torch, 5)
    with Session(Options(device="cpu")) as session:
        (case,) = session.cases(STRATEGY, [SCENARIO], ["fp16"])
        source = session.declarations[STRATEGY].source
        session.judge(case)

        def launch(work: Callable[[RankContext], None]) -> None:
            list(session.launcher.run(source.template, work, 60))

        ours = seconds(partial(launch, partial(training.train, source, case, None)), 25)
        empty, bare = (
            seconds(partial(launch, each), 25) for each in (floors.nothing, partial(floors.unwatched, source, case))
        )
        judged = seconds(lambda: session.judge(case), 25)
    print(f"MultiProcessTestCase   {theirs:7.3f} s a case")
    print(f"floor: empty ranks     {empty:7.3f} s a case: {theirs / empty:.0f}x")
    print(f"floor: DeepSpeed alone {bare:7.3f} s a case: {theirs / bare:.0f}x")
    print(f"halfcheck              {ours:7.3f} s a case: {theirs / ours:.0f}x")
    print(f"halfcheck, judged too  {judged:7.3f} s a case: {theirs / judged:.0f}x", flush=True)
    if options.suite or options.spawn:
        fork, cases = whole_suite("fork")
        print(
            f"{len(cases)} cases with fork    {fork:7.1f} s, as long as {fork / theirs:.1f} under MultiProcessTestCase",
            flush=True,
        )
    if options.spawn:
        spawn, same = whole_suite("spawn")
        print(f"{len(same)} cases with spawn   {spawn:7.1f} s: fork is {spawn / fork:.0f}x faster")
        if differing := [ours["id"] for ours, theirs in zip(cases, same, strict=True) if ours != theirs]:
            sys.exit(f"fork and spawn differ in {differing}")
        print("every verdict and figure is the same")


if __name__ == "__main__":
    main()
