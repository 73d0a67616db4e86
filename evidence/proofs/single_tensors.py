"""In bf16, seeds a wrong factor into one tensor at a time: 0.75 on each weight matrix, and the stated one on each."""

import sys
from dataclasses import replace
from pathlib import Path

import sizing
from halfcheck.suite.catalog import workloads
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
MODELS = {
    "llama_long": None,
    "experts": None,
    "hf_llama": f"{FIXTURES / 'workloads' / 'real_models.py'}:hf_llama",
    "hf_mixtral": f"{FIXTURES / 'workloads' / 'real_models.py'}:hf_mixtral",
}
STACKS = {"autocast": "OneTensorOffUnderAutocast", "half weights": "OneTensorOff"}
FACTOR = 0.75


def count_missed(session: Session, model: str, stack: str, every: int) -> int:
    scenario = "model_plain" if MODELS[model] else model
    (case,) = session.cases(f"{FIXTURES / 'strategies' / 'faulty.py'}:{STACKS[stack]}", [scenario], ["bf16"])

    def seeded(factor: float, name: str):
        return session.judge(replace(case, scenario=replace(case.scenario, about=f"{factor} {name}")))

    def caught(factor: float, name: str) -> bool:
        return {(each.check, each.parameter) for each in seeded(factor, name).findings} == {("gradient", name)}

    matrices = [name for name, value in workloads.construct(case).model.named_parameters() if value.dim() > 1][::every]
    correct = seeded(1, matrices[0])
    worst = correct.worst_tensor
    missed = [name for name in matrices if not caught(FACTOR, name)]
    stated = all(caught(1 + sign * worst.sensitivity, worst.name) for sign in (1, -1))
    print(
        f"{model}, {stack}: {len(matrices) - len(missed)} of {len(matrices)} matrices; states {worst.sensitivity:.1%} "
        f"for {worst.name}, which is {'caught' if stated else 'MISSED'} both ways",
        *missed,
        *correct.findings,
        flush=True,
    )
    return len(missed) + (not stated) + len(correct.findings)


def main() -> int:
    parser, missed = sizing.parser(__doc__), 0
    parser.add_argument("models", nargs="*", help=f"out of {', '.join(MODELS)}")
    options = parser.parse_args()
    for model in options.models or MODELS:
        with Session(Options(device=options.device, workload=MODELS[model], steps=MODELS[model] and 2)) as session:
            missed += sum(count_missed(session, model, stack, options.every) for stack in STACKS)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
