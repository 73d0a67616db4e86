"""The seeded faults under halfcheck, and under the usual test: allclose(atol=1e-3) on the final weights."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import broken
from halfcheck import trace, training
from halfcheck.case import Case
from halfcheck.isolation.blame import RunFailed
from halfcheck.judge.reference import Reference
from halfcheck.survey import Declaration
from rig import BY_NAME, TESTS, Rig

USUAL_TOLERANCE = 1e-3
PLAIN = ("sgd", "adam")
CORRECT = ("sgd", "adam", "batchnorm", "transformer")
SEEDS = range(10)


def fp32_weights(case: Case) -> dict[str, torch.Tensor]:
    scenario, reference = case.scenario, Reference(case)
    masters = {name: reference.weights[name] for name in reference.trainable}
    optimizer = scenario.optimizer.build(masters)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, scenario.lr_factor)
    overflows = {event.step for event in scenario.events if event.kind in ("inf", "nan", "element")}
    for step in sorted(set(range(1, scenario.steps + 1)) - overflows):
        for name, gradient in reference.run(step).gradients.items():
            masters[name].grad = gradient
        if scenario.clip_norm:
            torch.nn.utils.clip_grad_norm_(masters.values(), scenario.clip_norm)
        if scenario.clip_value:
            torch.nn.utils.clip_grad_value_(masters.values(), scenario.clip_value)
        optimizer.step()
        scheduler.step()
    return masters


def allclose_rejects(rig: Rig, declaration: Declaration, case: Case) -> bool:
    """Where the scenario saves a checkpoint, the final weights are those of the resumed run."""
    case, files = replace(case, scenario=replace(case.scenario, free_after=None)), None
    for _ in range(1 if case.scenario.save_after is None else 2):
        work = partial(training.train, declaration.source, case, files)
        try:
            sent = list(rig.launcher.run(declaration.source.template, work, 60))
        except RunFailed:
            return True
        files = {path: data for _, each in sent if isinstance(each, dict) for path, data in each.items()}
    *_, last = trace.read(sent, case.ranks)
    final = last.tensors[trace.MASTER]
    pairs = ((final[name].float(), weight) for name, weight in fp32_weights(case).items())
    return not all(
        got.shape == wanted.shape and torch.allclose(got, wanted, atol=USUAL_TOLERANCE) for got, wanted in pairs
    )


def main() -> int:
    caught, plainly, at_best = 0, 0, 0
    with Rig() as rig:

        def usual(strategy: str, scenario: str, precision: str) -> bool:
            declaration = rig.declare(strategy, [BY_NAME[scenario]], [precision])
            return any(allclose_rejects(rig, declaration, case) for case in declaration.cases)

        def tells_apart(strategy: str, scenario: str, precision: str) -> bool:
            return usual(strategy, scenario, precision) and not usual("apex_o2", scenario, precision)

        for name, kind in broken.ALL.items():
            strategy, (check, _, scenario, precision) = f"{TESTS / 'broken.py'}:{name}", kind.caught
            ours = any(finding.check == check for finding in rig.judge(strategy, scenario, precision).findings)
            plain = any(tells_apart(strategy, each, precision) for each in PLAIN)
            best = plain or tells_apart(strategy, scenario, precision)
            print(
                f"{name:30} {check:10} halfcheck {ours!s:6} allclose {plain!s:6} with {scenario}: {best}",
                flush=True,
            )
            caught, plainly, at_best = caught + ours, plainly + plain, at_best + best
        print(f"Of {len(broken.ALL)} faults halfcheck catches {caught}.")
        print(f"allclose catches {plainly} in plain training, and {at_best} given the scenario that shows each.")
        declaration = rig.declare("native_amp", [BY_NAME[name] for name in CORRECT])
        for precision in ("fp16", "bf16"):
            cases = [
                replace(each, seed=seed) for each in declaration.cases if each.precision == precision for seed in SEEDS
            ]
            theirs = sum(allclose_rejects(rig, declaration, case) for case in cases)
            ours = sum(bool(rig.run(declaration, case, case.seed).findings) for case in cases)
            print(f"Of {len(cases)} correct {precision} runs allclose rejects {theirs}, and halfcheck {ours}.")
    return int(caught < len(broken.ALL))


if __name__ == "__main__":
    sys.exit(main())
