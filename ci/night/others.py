"""The tasks beside the suite: reproductions, regressions and proofs. Costs are rough."""

import tomllib
from collections.abc import Iterator
from dataclasses import replace

from night.task import ROOT, Task, script

ROWS_PER_TASK = 10


def findings(device: str, every: int) -> Iterator[Task]:
    for path in sorted((ROOT / "evidence" / "findings").glob("*.py"))[::every]:
        yield script(str(path.relative_to(ROOT)), 25)


def regressions(device: str, every: int) -> Iterator[Task]:
    rows = tomllib.loads((ROOT / "evidence" / "regressions" / "regressions.toml").read_text())
    names = list(rows)[::every]
    for number, start in enumerate(range(0, len(names), ROWS_PER_TASK), 1):
        some = names[start : start + ROWS_PER_TASK]
        yield replace(script("evidence/regressions/run.py", 80 * len(some), *some), name=f"regressions-{number}")


def proof(device: str, every: int) -> Iterator[Task]:
    sized, cases = [f"--device={device}", f"--every={every}"], max(10_000 // every, 8)
    yield script("evidence/proofs/sensitivity.py", 15 + 300 / min(every, 4), *sized, ranks=2)
    yield script("evidence/proofs/seeded_faults.py", 15 + 800 / every, *sized, ranks=2)
    yield script("evidence/proofs/false_alarms.py", 200 + cases, sized[0], f"--cases={cases}", ranks=2)
    yield script("evidence/proofs/single_tensors.py", 100 + 600 / every, *sized, ranks=2)
    yield script("evidence/proofs/real_model.py", 600 / min(every, 2), *sized, ranks=2)
    yield script("evidence/proofs/shrunk_models.py", 30 + 800 / every, *sized, ranks=2)
    yield script("evidence/proofs/brought_workloads.py", 60 + 140 / every, *sized, ranks=2)
    scripts = script("evidence/correct_scripts/run.py", 3000 / min(every, 36), sized[1])
    yield replace(scripts, name="proofs-correct_scripts")
    pairs = script("evidence/two_runs/run.py", 4000 / min(every, 80), sized[1])
    yield replace(pairs, name="proofs-two_runs")
    parallel = script("evidence/parallel/run.py", 5000 / min(every, 80), sized[1])
    yield replace(parallel, name="proofs-parallel")
    if every == 1:  # the table in the docs can be held only against a whole run
        yield replace(script("evidence/profiles/run.py", 400), name="proofs-profiles")
        yield replace(script("evidence/libraries/run.py", 2400, "--check"), name="proofs-libraries")


PARTS = {"findings": findings, "regressions": regressions, "proof": proof}
