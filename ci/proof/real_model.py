"""Seeds a wrong gradient factor into ZeRO-2 on pretrained distilgpt2. Needs the Hugging Face hub and 12 GiB."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from halfcheck import user_scenarios
from rig import TESTS, Rig

MODEL = "hf:distilbert/distilgpt2"
FAULTS = {"fp16": "five_percent_off", "bf16": "twenty_percent_off"}


def main() -> int:
    plain = user_scenarios.fit(MODEL, 2, 2, 0, 1).scenarios[0]
    missed = 0
    with Rig() as rig:
        torch.set_num_threads(2)
        for precision, fault in FAULTS.items():
            findings = rig.judge(f"{TESTS / 'faulty_deepspeed.py'}:{fault}", plain, precision).findings
            print(f"{precision}, {fault}:", *findings or ["MISSED"], flush=True)
            missed += [finding.check for finding in findings] != ["gradient"]
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
