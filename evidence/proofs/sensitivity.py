"""The smallest wrong gradient factor that each built-in model catches: on every seed, and both up and down."""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

import sizing
from halfcheck.judge.verdict import Verdict
from halfcheck.spec.case import Case
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
SCENARIOS = ("sgd", "adam", "batchnorm", "transformer")
SEEDS = range(3)
LADDERS = {
    "fp16": (0.005, 0.004, 0.003, 0.002, 0.0015, 0.001),
    "bf16": (0.03, 0.025, 0.02, 0.015, 0.012, 0.01),
}


def main() -> int:
    options, missed = sizing.parser(__doc__).parse_args(), 0
    small = options.every > 1
    seeds = SEEDS[:: options.every]
    with Session(Options(device=options.device)) as session:
        for name in SCENARIOS[:: options.every]:
            for precision, ladder in LADDERS.items():
                (case,) = session.cases(f"{FIXTURES / 'strategies' / 'faulty.py'}:OffByAbout", [name], [precision])

                def verdict(factor: float, seed: int, case: Case = case) -> Verdict:
                    return session.judge(replace(case, scenario=replace(case.scenario, about=str(factor)), seed=seed))

                smallest = None
                for off in ladder[:: 1 + small]:
                    if not all(verdict(1 + sign * off, seed).findings for seed in seeds for sign in (1, -1)):
                        break
                    smallest = off
                stated = statistics.median(verdict(1, seed).sensitivity for seed in seeds)
                caught = f"{smallest:.2%}" if smallest else f"not even {ladder[0]:.1%}"
                print(f"{name:12} {precision}  catches {caught}, states {stated:.2%}", flush=True)
                missed += smallest is None
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
