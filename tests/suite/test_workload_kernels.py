"""A workload's custom backward pass is held against its own forward pass, and what the suite leaves out is named."""

from dataclasses import replace

import pytest

from tests.support.paths import WORKLOADS
from tests.support.rig import Rig

FILE = WORKLOADS / "with_kernels.py"
LINES = FILE.read_text().splitlines()
ACCEPTED = """
[[issue]]
id = "our-surrogate"
description = "HalfDerivative is meant so."
package = "torch"
signatures = ["gradient:backward_differs"]
tags = ["HalfDerivative"]
"""


def place(line, below=0):
    return f"{FILE.name}:{LINES.index(line) + 1 + below} "


def backward_of(name):
    return place(f"class {name}(torch.autograd.Function):", below=2)


@pytest.fixture(scope="module")
def meant():
    with Rig(workload=f"{FILE}:meant") as session:
        yield session


def test_a_wrong_one_fails_with_its_name_and_line_and_a_surrogate_can_be_accepted(tmp_path):
    (tmp_path / "issues.toml").write_text(ACCEPTED)
    with Rig(workload=f"{FILE}:wrong", known_issues=[str(tmp_path / "issues.toml")]) as session:
        (case,) = session.cases("native_amp", ["model_accumulate"], ["bf16"])
        result = session.run(case)
    assert result["status"] == "failed"
    assert [(each["signature"], each["known"]) for each in result["findings"]] == [
        (["wrong_backward"], []),
        (["backward_differs"], ["our-surrogate"]),
        (["backward_differs"], []),
    ]
    ones, half, sine = (each["text"] for each in result["findings"])
    assert "FirstRowsGradient at " in ones and backward_of("FirstRowsGradient") in ones
    assert "HalfDerivative at " in half and backward_of("HalfDerivative") in half
    assert "with_kernels.wrong_sine" in sine and place("def wrong_sine_backward(ctx, gradient):") in sine


def test_right_ones_and_stated_choices_stay_quiet(meant):
    verdict = meant.verdict("native_amp", "model_accumulate", "bf16")
    assert (verdict.findings, verdict.not_tested) == ([], [])
    assert not any("backward" in each for each in [*meant.fitted.notes, *meant.fitted.not_tested])
    assert {trial.name: trial.outcome for trial in meant.fitted.backward_trials} == {
        "Right": "right",
        "StraightThrough": "jumps",
        "Reversal": "identity",
        "Clamping": "limits",
        "with_kernels.right_sine.default": "right",
    }


def test_tf32_that_a_workload_allows_is_listed_as_not_tested(meant):
    assert any(each.startswith("TF32") for each in meant.fitted.not_tested)


def test_a_workload_without_a_layer_for_fp8_is_skipped_with_the_reason(meant):
    (case,) = meant.cases("native_amp", ["model_plain"], ["bf16"])
    result = meant.run(replace(case, policy=replace(case.policy, fp8_multiple=16)))
    assert (result["status"], "nothing would run in fp8" in result["reason"]) == ("skipped", True)
