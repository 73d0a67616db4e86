"""The pairs of the proof, with one seed. Those that take long, or import another framework, are left to the nightly."""

import pytest

from tests.support.two_runs import PAIRS, diff_of_pair

NIGHTLY = {"compiled", "long", "long-sgd", "bf16-wide", "zero1", "accelerate", "fabric-against-trainer", "other-decay"}


def case(name):
    is_slow = "frameworks.py" in PAIRS[name].two or PAIRS[name].kind == "agree"
    return pytest.param(name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name", [case(name) for name in PAIRS if name not in NIGHTLY])
def test_a_pair_gets_its_verdict_stage_and_cause(tmp_path, name):
    result = diff_of_pair(tmp_path, name)
    assert PAIRS[name].is_met_by(result), result.text
    assert result.exit_code == {"agree": 0, "differ": 1, "not comparable": 5}[PAIRS[name].kind]
