"""Each framework passes under the suite. tests/script/test_frameworks.py does the same for `halfcheck run`."""

import pytest

STRATEGIES = [
    "native_amp",
    "apex_o1",
    "apex_o2",
    "fsdp1",
    "fsdp2",
    "deepspeed_zero2",
    "deepspeed_zero3",
    "lightning_amp",
    "fabric_amp",
    "accelerate",
    "hf_trainer",
]


@pytest.mark.parametrize(("scenario", "precision"), [("one_element", "fp16"), ("accumulate_4", "bf16")])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_overflow_and_accumulation_are_judged_and_pass(rig, strategy, scenario, precision):
    verdict = rig.verdict(strategy, scenario, precision)
    assert [str(finding) for finding in verdict.findings] == []
    assert {"gradient", "update"} <= verdict.ran
