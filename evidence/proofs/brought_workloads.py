"""Workloads that bring an optimizer or run in fp8, under right stacks and under broken twins of them."""

import sys
from pathlib import Path
from typing import NamedTuple

import sizing
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
SHARDED = FIXTURES / "strategies" / "sharded_state.py"
IN_FP8 = FIXTURES / "strategies" / "in_fp8.py"
RIGHT = (
    *("native_amp", "apex_o2", "fsdp1", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"),
    *("accelerate", "lightning_amp", "hf_trainer"),
)
PARTING = ("Fsdp1Parts", "Fsdp2Parts", "zero2_parts", "zero3_parts")
FORGETTING = ("Fsdp1Forgets", "Fsdp2Forgets", "zero2_forgets", "zero3_forgets")


class Row(NamedTuple):
    strategy: str
    scenario: str
    fault: str | None = None
    """The check and the signature that have to be found. None means that nothing may be."""


FP8_ROWS = [
    Row("torchao_float8", "model_plain"),
    Row("torchao_float8", "model_accumulate"),
    Row(f"{IN_FP8}:SaturatingScale", "model_plain", "precision:fp8_scale"),
]
ROWS = {
    "brought_optimizers.py:nadam": [
        *(Row(name, "model_resume") for name in RIGHT),
        *(Row(f"{SHARDED}:{name}", "model_resume", "ranks:moments_differ") for name in PARTING),
        *(Row(f"{SHARDED}:{name}", "model_resume", "resume:moments_differ") for name in FORGETTING),
        # Torch's load_state_dict casts NAdam's fp32 mu_product to the dtype of the weights.
        Row("pure_bf16", "model_resume", "resume:moments_differ"),
    ],
    "brought_optimizers.py:lion": [Row(name, "model_resume") for name in RIGHT],
    "for_fp8.py:one_layer": FP8_ROWS,
    "for_fp8.py:routed": FP8_ROWS,
}


def is_as_expected(session: Session, row: Row) -> bool:
    (case,) = session.cases(row.strategy, [row.scenario], ["bf16"])
    found = {f"{each.check}:{'+'.join(each.signature)}" for each in session.judge(case).findings}
    as_expected = row.fault in found if row.fault else not found
    outcome = ", ".join(sorted(found)) or "nothing"
    print(f"  {Path(row.strategy).name:32} {row.scenario:17} {outcome}{'' if as_expected else '  WRONG'}", flush=True)
    return as_expected


def main() -> int:
    options = sizing.parser(__doc__).parse_args()
    results = []
    for workload, rows in ROWS.items():
        print(workload)
        with Session(Options(device=options.device, workload=str(FIXTURES / "workloads" / workload))) as session:
            results += [is_as_expected(session, row) for row in rows[:: options.every]]
    print(f"{sum(results)} of {len(results)} cases ended as they should.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
