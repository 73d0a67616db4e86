"""Writes docs/strategies.md from what the strategies declare. With --check, fails if it is out of date."""

import sys
from pathlib import Path

from halfcheck.spec.policy import ALL_FEATURES, SCALER_FEATURES, Policy
from halfcheck.suite.declaration import Declaration
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

ROOT = Path(__file__).parents[1]
INTRO = """\
# Strategies

`ci/venv python ci/strategies_page.py` writes this page from the strategies' own declarations, under the releases in
`ci/constraints.txt`. All drive the real framework, except `apex_o1` and `apex_o2`: NVIDIA has removed `apex.amp`, so
those are written here in its style. `deepspeed_autocast` is `torch_autocast` mode at stage 2, and
`deepspeed_zero1_fp32_accum` is DeepSpeed's `BF16_Optimizer`. At stage 0 the `own_adam` scenarios run `FP16_Optimizer`
with `FusedAdam`, and the others `FP16_UnfusedOptimizer`; under offload they run `DeepSpeedCPUAdam`.
`torchao_float8` is [torchao's float8 training](kernels.md#fp8-in-the-suite) under autocast and DDP. Nine strategies
[share a model among their ranks](parallel.md#in-the-suite).

The `deepspeed_autocast*` strategies need DeepSpeed 0.17.2, and `accelerate_fsdp2` and `hf_trainer_fsdp2` need
Accelerate 1.6. AutoTP needs DeepSpeed 0.18.6, and 0.19.6 for all but its Llama.
On an older release they say so, and offer no case.

| Strategy | Precisions | Layers get | Masters | fp16 scaler | Non-finite bf16 step | Scheduler on a skip | CPU shims |
|---|---|---|---|---|---|---|---|"""


def has(policy: Policy, feature: str) -> bool:
    """Tell whether a policy has a feature. One that concerns the loss scaler counts only where there is a scaler."""
    return feature in policy.features and (policy.scaler is not None or feature not in SCALER_FEATURES)


def scaler(policy: Policy | None) -> str:
    if not policy or not policy.scaler:
        return "none"
    traits = {
        "first growth a step late": policy.scaler.grows_late,
        f"ceiling {policy.scaler.ceiling or 0:,.0f}": policy.scaler.ceiling,
        "raises at the floor": policy.scaler.floor_error,
    }
    return ", ".join(words for words, holds in traits.items() if holds) or "as GradScaler"


def fp8(policy: Policy) -> str:
    return f", cast to fp8 where sizes are multiples of {policy.fp8_multiple}" if policy.fp8_multiple else ""


def table(declarations: list[Declaration], shims: list[str]) -> list[str]:
    """Return the rows of the table. Strategies that declare the same share one."""
    names: dict[str, list[str]] = {}
    for each in declarations:
        names.setdefault(declared(each, shims), []).append(f"`{each.source.name}`")
    return [f"| {', '.join(alike)} | {cells} |" for cells, alike in names.items()]


def declared(each: Declaration, shims: list[str]) -> str:
    policy, bf16 = next(iter(each.policies.values())), each.policies.get("bf16")
    cells = [
        ", ".join(each.policies),
        policy.weights + "".join(f", fp32 {layer}" for layer in policy.fp32_layers) + fp8(policy),
        "fp32" if policy.masters else "none",
        scaler(each.policies.get("fp16")),
        "-" if not bf16 else "skipped" if bf16.skips_without_scaler else "not promised",
        policy.scheduler_on_skip + ("; a step counts once for each rank" if policy.scheduler_per_rank else ""),
        ", ".join(str(shims.index(shim) + 1) for shim in each.shims) or "none",
    ]
    return " | ".join(cells)


def page(declarations: list[Declaration]) -> str:
    shims = list(dict.fromkeys(shim for each in declarations for shim in each.shims))
    lines = [INTRO, *table(declarations, shims), "", "## CPU shims", ""]
    lines += [f"{number}. {shim[0].upper()}{shim[1:]}." for number, shim in enumerate(shims, 1)]
    lines += ["", "## Features", "", "| Feature | The strategy | Who has it |", "|---|---|---|"]
    for feature, meaning in ALL_FEATURES.items():
        have = [each for each in declarations if any(has(policy, feature) for policy in each.policies.values())]
        lack = [each for each in declarations if each not in have]
        names = ", ".join(f"`{each.source.name}`" for each in min(have, lack, key=len))
        who = names if len(have) <= len(lack) else f"all but {names}" if lack else "all"
        lines.append(f"| `{feature}` | {meaning} | {who} |")
    lines += ["", "## What frameworks and adapters refuse", ""]
    for reason in dict.fromkeys(reason for each in declarations for reason in each.refusals):
        names = ", ".join(f"`{each.source.name}`" for each in declarations if reason in each.refusals)
        lines.append(f"- {names}: {reason}.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with Session(Options(strategy=["all"], device="cpu", forbid_skips=True)) as session:
        session.collect()
        text = page(list(session.declarations.values()))
    target = ROOT / "docs" / "strategies.md"
    if "--check" not in sys.argv:
        target.write_text(text)
    elif target.read_text() != text:
        sys.exit("docs/strategies.md is out of date: run ci/venv python ci/strategies_page.py")
