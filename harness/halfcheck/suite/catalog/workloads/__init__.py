"""Builds a case's model and data. Every rank and the reference do so on their own, from the same seed."""

import math
import random
import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Scenario
from halfcheck.suite.adapter.batches import pack
from halfcheck.suite.adapter.placement import use_true_fp32
from halfcheck.suite.adapter.task import SplitWorkload, Task, Workload
from halfcheck.suite.catalog.workloads import aligned, compiled, exact, hf, hf_models, language, models, user

BUILT_IN = exact.WORKLOADS | models.WORKLOADS | language.WORKLOADS | compiled.WORKLOADS | hf_models.WORKLOADS
BUILT_IN |= aligned.WORKLOADS
VAST = 2.0**72  # a gradient near 1 then has squares beyond fp32's 2^128
MOST_USER_BATCHES = 64  # bounds the memory that a long run holds


@dataclass
class Data:
    case: Case
    batches: list[Any]

    def __call__(self, step: int, rank: int) -> list[dict[str, Any]]:
        """Return the micro-batches of one rank in one step."""
        scenario, ranks = self.case.scenario, self.case.ranks
        found = []
        window = scenario.window(step)
        for micro in range(window):
            gain = scenario.gain
            for event in (each for each in scenario.events if each.step == step):
                if event.kind in ("inf", "nan") and (event.micro % window, event.rank % ranks) == (micro, rank):
                    gain = math.inf if event.kind == "inf" else math.nan
                elif event.kind == "vast":
                    gain *= VAST
            turn = (step - 1) * scenario.accumulation + micro
            data = self.batches[(turn * ranks + rank) % len(self.batches)]
            # As in most scripts, all ranks have one seed. Sharded stacks need them to drop the same layers.
            found.append({"data": data, "gain": gain, "seed": zlib.crc32(f"{self.case.seed} {turn}".encode())})
        return found


def is_built_in(scenario: Scenario) -> bool:
    return scenario.workload in BUILT_IN


def prepare(scenario: Scenario) -> None:
    """Import what a workload of ours would import on every rank, or raise `Unavailable`."""
    if scenario.workload in hf_models.WORKLOADS:
        hf_models.prepare(scenario.workload)
    if scenario.workload in compiled.WORKLOADS:
        compiled.prepare()
    if scenario.workload.startswith(hf.PREFIX):
        hf.prepare()


def construct(case: Case) -> Workload:
    torch.manual_seed(case.seed)
    random.seed(case.seed)
    np.random.seed(case.seed)
    name = case.scenario.workload
    workload = BUILT_IN[name](case) if is_built_in(case.scenario) else user.construct(name)
    if "side_loss" in case.scenario.needs and not isinstance(workload, SplitWorkload):
        workload = models.with_side_loss(workload)
    use_true_fp32()
    return workload


def build(case: Case) -> tuple[Task, Data]:
    workload = construct(case)
    scenario = case.scenario
    # Several frameworks make their masters from the half weights, so start from values that half holds.
    with torch.no_grad():
        for parameter in workload.model.parameters():
            parameter.copy_(parameter.to(case.dtype))
    wanted = scenario.steps * scenario.accumulation * case.ranks
    batches = islice(workload.batches, wanted if is_built_in(scenario) else min(wanted, MOST_USER_BATCHES))
    return Task(workload, from_user=not is_built_in(scenario)), Data(case, [pack(batch) for batch in batches])
