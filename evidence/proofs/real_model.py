"""Seeds a wrong gradient factor into ZeRO-2 on pretrained distilgpt2. Needs the Hugging Face hub."""

import sys
from pathlib import Path

import sizing
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

FAULTY = Path(__file__).parents[2] / "tests" / "fixtures" / "strategies" / "faulty_deepspeed.py"
MODEL = "hf:distilbert/distilgpt2"
FAULTS = {"fp16": "five_percent_off", "bf16": "twenty_percent_off"}


def main() -> int:
    options, missed = sizing.parser(__doc__).parse_args(), 0
    with Session(Options(device=options.device, workload=MODEL, steps=1)) as session:
        for precision, fault in [*FAULTS.items()][:: -options.every]:
            (case,) = session.cases(f"{FAULTY}:{fault}", ["model_plain"], [precision])
            findings = session.judge(case).findings
            print(f"{precision}, {fault}:", *findings or ["MISSED"], flush=True)
            missed += [finding.check for finding in findings] != ["gradient"]
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
