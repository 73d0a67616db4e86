"""A workload's custom backward pass is held against its own forward pass."""

from tests.support.paths import WORKLOADS
from tests.support.rig import Rig

FILE = WORKLOADS / "with_kernels.py"
ACCEPTED = """
[[issue]]
id = "our-surrogate"
description = "HalfDerivative is meant so."
package = "torch"
signatures = ["gradient:backward_differs"]
tags = ["HalfDerivative"]
"""


def backward_of(name):
    """Return the place of a function's backward pass, which is two lines below its class statement."""
    line = FILE.read_text().splitlines().index(f"class {name}(torch.autograd.Function):") + 3
    return f"{FILE.name}:{line} "


def test_a_wrong_one_fails_with_its_name_and_line_and_a_surrogate_can_be_accepted(tmp_path):
    (tmp_path / "issues.toml").write_text(ACCEPTED)
    with Rig(workload=f"{FILE}:wrong", known_issues=[str(tmp_path / "issues.toml")]) as session:
        (case,) = session.cases("native_amp", ["model_accumulate"], ["bf16"])
        result = session.run(case)
    ones, half = result["findings"]
    assert (result["status"], ones["signature"], half["signature"]) == (
        "failed",
        ["wrong_backward"],
        ["backward_differs"],
    )
    assert "FirstRowsGradient at " in ones["text"] and backward_of("FirstRowsGradient") in ones["text"]
    assert "HalfDerivative at " in half["text"] and backward_of("HalfDerivative") in half["text"]
    assert (ones["known"], half["known"]) == ([], ["our-surrogate"])


def test_a_right_one_and_stated_choices_stay_quiet():
    with Rig(workload=f"{FILE}:meant") as session:
        verdict = session.verdict("native_amp", "model_accumulate", "bf16")
        assert (verdict.findings, verdict.not_tested, session.fitted.not_tested) == ([], [], [])
        assert not any("backward" in note for note in session.fitted.notes)
        assert {trial.name: trial.outcome for trial in session.fitted.backward_trials} == {
            "Right": "right",
            "StraightThrough": "jumps",
            "Reversal": "identity",
            "Clamping": "limits",
        }
