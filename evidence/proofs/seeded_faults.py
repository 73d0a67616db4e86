"""The seeded faults under halfcheck, and under the usual test: allclose(atol=1e-3) on the final weights."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import sizing
from halfcheck import loading
from halfcheck.processes.blame import RunFailed
from halfcheck.spec.case import Case
from halfcheck.suite import training
from halfcheck.suite.catalog import workloads
from halfcheck.suite.options import Options
from halfcheck.suite.recording import records
from halfcheck.suite.session import Session

BROKEN = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "strategies" / "broken.py"
USUAL_TOLERANCE = 1e-3
PLAIN = ("sgd", "adam")
CORRECT = ("sgd", "adam", "batchnorm", "transformer")
SEEDS = range(10)


def fp32_weights(case: Case) -> dict[str, torch.Tensor]:
    scenario, (task, data) = case.scenario, workloads.build(case)
    masters = {name: value for name, value in task.model.named_parameters() if value.requires_grad}
    optimizer = scenario.optimizer.build(masters)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, scenario.lr_factor)
    overflows = {event.step for event in scenario.events if event.kind in ("inf", "nan", "element")}
    for step in sorted(set(range(1, scenario.steps + 1)) - overflows):
        optimizer.zero_grad()
        batches = [batch for rank in range(case.ranks) for batch in data(step, rank)]
        for batch in batches:
            (task(batch) / len(batches)).backward()
        if scenario.clip_norm:
            torch.nn.utils.clip_grad_norm_(masters.values(), scenario.clip_norm)
        if scenario.clip_value:
            torch.nn.utils.clip_grad_value_(masters.values(), scenario.clip_value)
        optimizer.step()
        scheduler.step()
    return masters


def allclose_rejects(session: Session, case: Case) -> bool:
    """Where the scenario saves a checkpoint, the final weights are those of the resumed run."""
    source = session.declarations[case.strategy].source
    case, files = replace(case, scenario=replace(case.scenario, free_after=None)), None
    for _ in range(1 if case.scenario.save_after is None else 2):
        work = partial(training.train, source, case, files)
        try:
            sent = list(session.launcher.run(source.template, work, 60))
        except RunFailed:
            return True
        files = {path: data for _, each in sent if isinstance(each, dict) for path, data in each.items()}
    *_, last = records.read(sent, case.ranks)
    final = last.tensors["master"]
    pairs = ((final[name].float(), weight) for name, weight in fp32_weights(case).items())
    return not all(
        got.shape == wanted.shape and torch.allclose(got, wanted, atol=USUAL_TOLERANCE) for got, wanted in pairs
    )


def main() -> int:
    caught, plainly, at_best = 0, 0, 0
    options = sizing.parser(__doc__).parse_args()
    broken = dict([*loading.load(f"{BROKEN}:ALL").items()][:: options.every])
    with Session(Options(device=options.device)) as session:

        def usual(strategy: str, scenario: str, precision: str) -> bool:
            return any(allclose_rejects(session, case) for case in session.cases(strategy, [scenario], [precision]))

        def tells_apart(strategy: str, scenario: str, precision: str) -> bool:
            return usual(strategy, scenario, precision) and not usual("apex_o2", scenario, precision)

        for name, kind in broken.items():
            strategy, (check, _, scenario, precision) = f"{BROKEN}:{name}", kind.caught
            (case,) = session.cases(strategy, [scenario], [precision])
            ours = any(finding.check == check for finding in session.judge(case).findings)
            plain = any(tells_apart(strategy, each, precision) for each in PLAIN)
            best = plain or tells_apart(strategy, scenario, precision)
            print(
                f"{name:30} {check:10} halfcheck {ours!s:6} allclose {plain!s:6} with {scenario}: {best}",
                flush=True,
            )
            caught, plainly, at_best = caught + ours, plainly + plain, at_best + best
        print(f"Of {len(broken)} faults halfcheck catches {caught}.")
        print(f"allclose catches {plainly} in plain training, and {at_best} given the scenario that shows each.")
        for precision in ("fp16", "bf16"):
            cases = [
                replace(each, seed=seed)
                for each in session.cases("native_amp", CORRECT, [precision])
                for seed in SEEDS[:: options.every]
            ]
            theirs = sum(allclose_rejects(session, case) for case in cases)
            ours = sum(bool(session.judge(case).findings) for case in cases)
            print(f"Of {len(cases)} correct {precision} runs allclose rejects {theirs}, and halfcheck {ours}.")
    return int(caught < len(broken))


if __name__ == "__main__":
    sys.exit(main())
