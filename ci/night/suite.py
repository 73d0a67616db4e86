"""Splits the suite into tasks, with the most telling cases first."""

import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfcheck.processes import devices
from halfcheck.spec.case import Case
from halfcheck.suite.adapter import registry
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session
from night.task import Task

CORE = (
    *("native_amp", "deepspeed_zero2", "deepspeed_zero3", "fsdp2", "hf_trainer", "lightning_amp", "accelerate"),
    "torchao_float8",
)
MODEL_PARALLEL = (
    *("tensor_parallel", "fsdp2_tensor_parallel", "fsdp2_hybrid", "pipelining", "lightning_model_parallel"),
    *("deepspeed_pipeline", "deepspeed_pipeline_zero0", "deepspeed_autotp", "deepspeed_autotp_zero0"),
)
WIDEST_MESH = 8  # ranks, on which only those strategies run
# Between them, these show most of the known issues and the real regressions.
TELLING = (
    *("growth", "one_element", "accumulate_4", "clip_active", "half_init", "resume_adam", "llama", "dropout"),
    *("trainer_tokens", "setting_overlap_comm", "fp8_ranges", "fp8_decoder"),
)
SUITE = "harness/halfcheck/test_suite.py::test_case"
MOST_CASES = 200  # in one task, so that results come often
START_UP = 15  # a task's imports take as long as this many cases
TRIPLES = 40  # combinations for each strategy and precision, beyond those that cover the pairs
COMBINATIONS = 2 * (100 + TRIPLES)  # about so many has a strategy, and each costs two ordinary cases
Tier = tuple[str, int, list[Case]]  # a launcher, a world size and their cases


@dataclass
class Suite:
    """The cases that this machine collects, and how fast it runs them."""

    device: str
    cases: list[Case]
    hardware: str
    seconds_per_case: float
    not_installed: list[str]


def survey(device: str, strategies: Sequence[str]) -> Suite:
    """Collect the cases of the installed strategies among these, and time a few."""
    known = registry.registered()
    missing = [name for name in strategies if known[name].missing]
    with Session(Options(device=device, strategy=[name for name in strategies if name not in missing])) as session:
        cases = session.collect()
        timed = [case for case in cases if case.scenario.name == "growth" and case.strategy in CORE][:3] or cases[:1]
        session.run(timed[0])  # which also starts the reference's process
        start = time.monotonic()
        for case in timed:
            session.run(case)
        return Suite(device, cases, session.hardware, (time.monotonic() - start) / len(timed), missing)


def is_telling(case: Case) -> bool:
    return case.scenario.name in TELLING


def tiers(cases: list[Case], sizes: list[int], launchers: list[str], widest: bool = False) -> Iterator[Tier]:
    """Yield the tiers from the most telling to the least. With `widest`, models are shared on `WIDEST_MESH` too."""
    for launcher, size, chosen in _tiers(cases, [*sizes, *[WIDEST_MESH] * widest], launchers):
        if size % 2:
            chosen = [case for case in chosen if case.strategy not in MODEL_PARALLEL]
        elif size not in sizes:
            chosen = [case for case in chosen if case.strategy in MODEL_PARALLEL]
        yield launcher, size, chosen


def _tiers(cases: list[Case], sizes: list[int], launchers: list[str]) -> Iterator[Tier]:
    size, *other_sizes = sorted(sizes, key=lambda size: size != devices.DEFAULT_RANKS)
    launcher, *other_launchers = launchers
    telling = [case for case in cases if is_telling(case)]
    rest = [case for case in cases if not (is_telling(case) or case.scenario.wide)]
    yield launcher, size, telling
    yield launcher, size, [case for case in rest if case.strategy in CORE]
    yield from ((launcher, other, telling) for other in other_sizes)
    # A launcher only starts the ranks, so the other scenarios would tell nothing new about it.
    yield from ((other, each, telling) for other in other_launchers for each in (size, *other_sizes))
    yield launcher, size, [case for case in rest if case.strategy not in CORE]
    yield from ((launcher, other, rest) for other in other_sizes)
    yield launcher, size, [case for case in cases if case.scenario.wide]


def tasks(device: str, chosen: Iterable[Tier], every: int, output: Path, options: list[str]) -> Iterator[Task]:
    """Yield tasks for every so many of the cases. Strategies that import the same frameworks share a task."""
    known, counts = registry.registered(), defaultdict(int)
    for launcher, size, cases in chosen:
        sample = _sample(cases, every, random.Random(f"{launcher} {size}"))
        by_frameworks = defaultdict(list)
        for case in (case for case in cases if case.id in sample):
            by_frameworks[known[case.strategy].needs].append(case)
        for _, group in sorted(by_frameworks.items(), key=lambda item: len(item[0])):
            for some in (group[start : start + MOST_CASES] for start in range(0, len(group), MOST_CASES)):
                counts[launcher, size] += 1
                strategies = ",".join(dict.fromkeys(case.strategy for case in some))
                selection = ["-phalfcheck.plugin", *options, f"--strategy={strategies}"]
                selection += [f"{SUITE}[{case.id}]" for case in some]
                yield task(device, launcher, size, output, selection, len(some), f"-{counts[launcher, size]}")


def pair_tasks(device: str, strategies: Sequence[str], seed: int, output: Path, options: list[str]) -> Iterator[Task]:
    """Yield a task for each strategy's pairs, with the triples that this seed draws. The core strategies lead."""
    for name in sorted(strategies, key=lambda name: name not in CORE):
        selection = ["harness", *options, f"--strategy={name}", "-m", "pairs", f"--triples={TRIPLES}", f"--seed={seed}"]
        found = task(device, "own", devices.DEFAULT_RANKS, output, selection, None, f"-pairs-{name}")
        yield replace(found, cost=START_UP + 2 * COMBINATIONS, report="pairs")


def _sample(cases: list[Case], every: int, draws: random.Random) -> set[str]:
    """Return the ids of one in so many cases. Every strategy keeps at least one."""
    by_strategy = defaultdict(list)
    for case in cases:
        by_strategy[case.strategy].append(case.id)
    return {each for ids in by_strategy.values() for each in draws.sample(ids, max(len(ids) // every, 1))}


def task(
    device: str, launcher: str, size: int, output: Path, selection: list[str], cases: int | None, part: str = ""
) -> Task:
    name = f"{launcher}-{size}{part}"
    torchrun = []
    if launcher == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}"]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--device={device}", f"--world-size={size}"]
    arguments += [f"--junitxml={output / 'junit' / name}.xml", f"--report={output / 'parts' / name}", *selection]
    return Task(name, [*torchrun, *arguments], START_UP + (cases or MOST_CASES), size, f"{launcher}-{size}", cases)
