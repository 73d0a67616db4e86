"""`halfcheck run` follows each framework, and names its known faults."""

import pytest

from tests.support.launch import signatures
from tests.support.paths import SCRIPTS, UPSTREAM
from tests.support.scripts import judge_script

# Each command, with words from what halfcheck must say that it saw.
RIGHT = {
    "with_fsdp.py": "FSDP2",
    "with_fsdp.py fsdp1": "FSDP1",
    "with_fsdp.py fsdp1 original": "fp16 weights with fp32 masters",
    "with_deepspeed.py 0": "DeepSpeed at stage 0",
    "with_deepspeed.py 1": "by norm at 0.5",
    "with_deepspeed.py 2": "over 2 micro-batches",
    "with_deepspeed.py 2 offload": "ZeRO-2 with offload",
    "with_deepspeed.py 2 autocast": "bf16 compute, fp32 weights",
    "with_deepspeed.py 3": "ZeRO-3",
    "with_deepspeed.py 3 offload": "as DeepSpeed promises",
    "with_deepspeed.py 3 offload kernel": "DeepSpeedCPUAdam",
    "with_lightning.py": "as Lightning promises",
    "with_fabric.py": "a growth of the scale on step 5 and an overflow on step 6",
    "with_accelerate.py": "3 backward passes a step",
    "with_trainer.py": "the mean over all targets of the step",
    "with_trainer.py lora": "bf16 compute",
    "with_trainer.py own": "the mean over all targets of the step",
    "choices.py": "the sum of a summed loss over 2 backward passes, with a loss weight of 0.3",
}


def slow_if_compiling(command):
    return pytest.param(command, marks=pytest.mark.slow) if "kernel" in command else command


def judge(folder, command, ranks=None):
    script, *words = command.split()
    return judge_script(folder, SCRIPTS / script, *words, world_size=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("command", [slow_if_compiling(command) for command in RIGHT])
def test_a_right_script_passes(tmp_path, command, ranks):
    result = judge(tmp_path, command, ranks)
    case = result.cases["script"]
    assert (result.code, case["checks"]["gradient"], case["not_judged"]) == (0, "passed", []), result.output
    assert case["sensitivity"] < 0.05
    assert RIGHT[command] in result.output
    assert f"ranks {ranks} on cpu" in result.output


@pytest.mark.parametrize(
    "command",
    [
        "with_spawn.py",
        pytest.param("with_lightning.py own_ranks", marks=pytest.mark.slow),
        pytest.param("with_lightning.py spawn", marks=pytest.mark.slow),
    ],
)
def test_ranks_that_the_script_starts_are_followed(tmp_path, command):
    result = judge(tmp_path, command)
    assert (result.code, result.cases["script"]["checks"]["ranks"]) == (0, "passed"), result.output


@pytest.mark.parametrize(
    ("command", "issue", "found"),
    [
        ("with_deepspeed.py 2 fp16", "deepspeed-growth-step", {"growth"}),
        ("with_trainer.py own wrong", "hf-trainer-own-loss-undivided", {"accumulation_summed"}),
        ("with_deepspeed.py 0 adam", "deepspeed-stage0-dummy-step", {"counted_at_start"}),
        ("with_accelerate.py fused", "accelerate-fused-skip-unreported", {"unreported", "advanced_on_skip"}),
    ],
)
def test_a_known_fault_fails_with_its_name_and_workaround(tmp_path, command, issue, found):
    result = judge(tmp_path, command, 1)
    assert (result.code, list(result.cases["script"]["known"])) == (1, [issue]), result.output
    assert signatures(result) == found
    assert f"known issue {issue}" in result.output
    assert "Workaround: " in result.output


def test_a_crash_that_is_a_known_issue_is_a_fault(tmp_path):
    result = judge_script(tmp_path, UPSTREAM / "fsdp_fused_clipping.py", world_size=2)
    assert (result.code, signatures(result)) == (1, {"raised"}), result.output
    assert list(result.cases["script"]["known"]) == ["torch-fsdp-fused-clipping"]


def test_fp16_that_is_really_fp32_is_no_pass(tmp_path):
    result = judge(tmp_path, "with_accelerate.py wrong")
    assert (result.code, signatures(result)) == (1, {"compute_dtype"}), result.output


@pytest.mark.parametrize(
    ("command", "signature"),
    [
        ([UPSTREAM / "deepspeed_muon_clipping.py"], "not_orthogonal"),
        ([SCRIPTS / "with_trainer.py", "ignored"], "wrong_mean"),
    ],
)
def test_a_broken_promise_is_named(tmp_path, command, signature):
    result = judge_script(tmp_path, *command, world_size=1)
    assert (result.code, signatures(result)) == (1, {signature}), result.output


def test_a_term_that_the_trainer_leaves_undivided_is_stated(tmp_path):
    result = judge_script(tmp_path, SCRIPTS / "with_trainer.py", "experts")
    assert (result.code, "counts 3 times its weight" in result.output) == (0, True), result.output


@pytest.mark.parametrize(("words", "found"), [(["ignored"], set()), ([], {"accumulation_twice"})])
def test_a_trainer_that_is_told_to_divide_promises_the_mean_of_its_micro_batches(tmp_path, words, found):
    result = judge_script(tmp_path, SCRIPTS / "with_trainer.py", "divided", *words, steps=1)
    assert (result.code, signatures(result)) == (len(found), found), result.output
