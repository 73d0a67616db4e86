"""Models whose tensors go through files and sketches are judged as sharply as small ones."""

from dataclasses import replace

import pytest

from halfcheck.suite import trial
from tests.support.launch import signatures
from tests.support.paths import SCRIPTS, STRATEGIES, WORKLOADS
from tests.support.scripts import judge_script

SLOW = pytest.mark.slow
WORKLOAD = f"{WORKLOADS / 'real_models.py'}:large_layers"


@pytest.fixture(scope="module")
def accumulating():
    return replace(trial.fit(WORKLOAD, "cpu", 2, 2, 0, 2).scenarios[0], accumulation=2)


@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp2",
        pytest.param("fsdp1", marks=SLOW),
        pytest.param("native_amp", marks=SLOW),
        pytest.param("deepspeed_zero2", marks=SLOW),
        pytest.param("deepspeed_zero3", marks=SLOW),
        pytest.param("lightning_fsdp", marks=SLOW),
        pytest.param("pure_bf16", marks=SLOW),
    ],
)
def test_a_correct_stack_passes(rig, accumulating, strategy):
    verdict = rig.verdict(strategy, accumulating, "bf16")
    assert (verdict.findings, verdict.not_judged) == ([], [])
    assert verdict.worst_tensor.sensitivity < 0.25


def test_a_fault_in_a_few_rows_is_caught(rig, accumulating):
    verdict = rig.verdict(f"{STRATEGIES / 'faulty.py'}:RowsLost", accumulating, "bf16")
    assert [(each.signature, each.parameter) for each in verdict.findings] == [(("unexplained",), "1.0.weight")]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [("fsdp", 2), *(pytest.param(*each, marks=SLOW) for each in (("", 1), ("", 2), ("zero3", 2)))],
)
def test_a_right_script_passes(tmp_path, words, ranks):
    result = judge_script(tmp_path, SCRIPTS / "large_layers.py", *words.split(), world_size=ranks, steps=2)
    assert (result.code, result.cases["script"]["not_judged"]) == (0, []), result.output


def test_a_right_script_passes_on_an_emulated_gpu(tmp_path):
    result = judge_script(tmp_path, SCRIPTS / "large_layers.py", emulated=True, steps=2)
    assert (result.code, "on cuda" in result.output) == (0, True), result.output


def test_a_script_that_loses_a_few_rows_fails(tmp_path):
    result = judge_script(tmp_path, SCRIPTS / "large_layers.py", "wrong")
    assert (result.code, signatures(result)) == (1, {"unexplained"}), result.output
    assert "1.0.weight" in result.output
