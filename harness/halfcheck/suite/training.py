"""The two calls that run in other processes: `prepare` in the template, and `train` on each rank."""

import copy
import os
from functools import partial
from pathlib import Path

import torch

from halfcheck.processes.messages import RankContext
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Scenario
from halfcheck.suite.adapter.job import Job
from halfcheck.suite.adapter.registry import Source
from halfcheck.suite.catalog import workloads

Files = dict[Path, bytes]


def prepare(source: Source, scenario: Scenario, device: str) -> None:
    workloads.prepare(scenario)
    source.load().prepare(scenario, device)


def train(source: Source, case: Case, checkpoint: Files | None, rank: RankContext) -> None:
    strategy = copy.copy(source.load())
    saves = case.scenario.save_after is not None
    if saves:
        os.chdir(rank.folder)  # the checkpoint has one relative path on all ranks, whichever disk they are on
        Job.checkpoint.mkdir()
    for path, content in (checkpoint or {}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    if case.scenario.poison_memory:
        torch.use_deterministic_algorithms(True, warn_only=True)  # fills uninitialised tensors with NaN
    task, data = workloads.build(case)
    job = Job(
        case,
        rank=rank.index,
        device=rank.device,
        send=rank.send,
        resuming=checkpoint is not None,
        task=task,
        data=data,
        construct=partial(workloads.construct, case),
    )
    strategy.train(job)
    if saves and checkpoint is None:
        rank.send({path: path.read_bytes() for path in Job.checkpoint.rglob("*") if path.is_file()})
