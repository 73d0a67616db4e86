"""Judges correct strategies on the scenarios that have a noise budget, over many seeds and kinds of arithmetic."""

import argparse
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, islice, product

import torch

from halfcheck.spec.case import Case
from halfcheck.suite.catalog.scenarios import SCENARIOS
from halfcheck.suite.catalog.workloads import exact
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

STRATEGIES = (
    *("native_amp", "apex_o2", "apex_o1", "fsdp2", "deepspeed_zero2", "fp32", "pure_bf16", "hf_trainer"),
    "torchao_float8",
)
SMALL = ("native_amp", "apex_o2", "fsdp2", "pure_bf16")
ARITHMETIC = list(product(("default", "native"), (True, False), (1, 2)))  # CPU kernels, oneDNN, threads
NOISY = [each for each in SCENARIOS if each.workload not in exact.WORKLOADS and not each.wide]
# Of the strategies' own scenarios, those that no known issue is about.
OWN = (
    *("own_muon", "load_module", "trainer_tokens", "trainer_tokens_single", "trainer_tokens_short_window"),
    *("trainer_loss_function", "trainer_optimizer", "trainer_frozen_embedding", "trainer_lora", "head_gpt_neox"),
)
DRIFT_EVERY = 4  # seeds; a drift case takes as long as twenty others


def is_known_to_fail(case: Case) -> bool:
    """Fused SGD loses half weights' updates, and Accelerate misses a fused optimizer's skips."""
    affected = case.strategy == "pure_bf16" or (case.strategy == "hf_trainer" and case.scenario.events)
    return bool(affected) and case.scenario.optimizer.kernel == "fused"


def judge(cases: int, first_seed: int, onednn: bool, ranks: int, device: str, strategies: list[str]) -> None:
    with Session(Options(device=device, world_size=ranks)) as session:
        rows, use_onednn = [], partial(torch._C._set_mkldnn_enabled, onednn)
        for name in strategies:
            offered = session.cases(name, [*NOISY, *OWN])
            session.launcher.warm({session.declarations[name].source.template: use_onednn}, "")
            # DeepSpeed is not a correct strategy on a step where its scale grows.
            grows = (case for case in offered if case.scenario.scaling.interval <= case.scenario.steps)
            faulty = [case for case in grows if "deepspeed" in name and case.precision == "fp16"]
            rows += [case for case in offered if case not in faulty and not is_known_to_fail(case)]
        random.Random(first_seed).shuffle(rows)  # so that a short run, too, meets every strategy
        due = (row for turn in count() for row in rows if not row.scenario.free_after or turn % DRIFT_EVERY == 0)
        for seed, case in enumerate(islice(due, cases), first_seed):
            verdict = session.judge(replace(case, seed=seed))
            steps = sum(point.budget_used is not None for point in verdict.points)
            print(json.dumps([f"{case.id} seed {seed} ranks {ranks}", steps, list(map(str, verdict.findings))]))


def campaign(cases: int, options: argparse.Namespace, index: int) -> tuple[int, int, int]:
    kernels, onednn, threads = ARITHMETIC[index]
    ranks = 1 + (onednn + (kernels == "native") + threads) % 2
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    env |= {"ATEN_CPU_CAPABILITY": kernels} if kernels == "default" else {}
    strategies = SMALL if options.small else STRATEGIES
    share = json.dumps([cases, options.first_seed + index * cases, onednn, ranks, options.device, strategies])
    done = subprocess.run([sys.executable, __file__, "--share", share], env=env, stdout=subprocess.PIPE, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    alarms = [f"\n  {name}: {findings[0]}" for name, _, findings in rows if findings]
    print(
        f"{kernels} kernels, oneDNN {onednn}, {threads} threads, {ranks} ranks: {len(alarms)} in {len(rows)}",
        *alarms,
        flush=True,
    )
    return len(rows), sum(steps for _, steps, _ in rows), len(alarms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--small", action="store_true", help="only the strategies that need nothing but torch")
    parser.add_argument("--share", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.share:
        judge(*json.loads(options.share))
        return 0
    # On a GPU the CPU's kernels do not matter. The last two kinds have one rank and two.
    kinds = range(len(ARITHMETIC))[-2 if options.device == "cuda" or options.small else 0 :]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(partial(campaign, -(-options.cases // len(kinds)), options), kinds)
    cases, steps, alarms = map(sum, zip(*results, strict=True))
    print(f"{alarms} false alarms in {cases} cases, with {steps} gradients judged")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
