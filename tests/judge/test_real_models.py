"""Correct stacks pass on what real models do, with a sharp budget, and a wrong gradient on the same model fails."""

from dataclasses import replace
from functools import cache

import pytest

from halfcheck import Scaling
from halfcheck.suite import trial
from tests.support import launch
from tests.support.paths import STRATEGIES, WORKLOADS
from tests.support.rig import BY_NAME

MODELS = WORKLOADS / "real_models.py"
KINDS = [
    *("dropout", "reparameterised", "python_and_numpy_draws", "own_generator", "sampled_actions", "gumbel"),
    *("random_slopes", "top_one_routing", "idle_by_count", "layer_drop", "idle_on_one_rank"),
    *("recomputed", "recomputed_reentrant", "recomputed_batchnorm", "recomputed_with_a_stop"),
    *("gradient_reversal", "straight_through", "fused_product", "tensor_hook", "gradient_penalty"),
    *("written_through_views", "lora_on_bf16", "caches_in_half", "long_sums", "convolutions"),
]


@cache
def plain(function):
    return replace(trial.fit(f"{MODELS}:{function}", "cpu", 2, 2, 0, 3).scenarios[0], about="")


def faulty(name):
    return f"{STRATEGIES / 'faulty.py'}:{name}"


def texts(verdict):
    return [str(finding) for finding in verdict.findings]


@pytest.mark.parametrize(
    ("function", "strategy", "precision"),
    [
        pytest.param(function, *stack, marks=pytest.mark.slow if stack[1] == "bf16" else ())
        for function in KINDS
        for stack in (("native_amp", "fp16"), ("native_amp", "bf16"), ("apex_o2", "bf16"))
        if (function, stack[1]) != ("random_slopes", "fp16")  # torch has no such kernel for the CPU
    ],
)
def test_a_correct_stack_passes(rig, function, strategy, precision):
    verdict = rig.verdict(strategy, plain(function), precision)
    assert texts(verdict) == []
    assert verdict.sensitivity < 0.1


@pytest.mark.parametrize("function", KINDS)
def test_a_wrong_factor_fails(rig, function):
    verdict = rig.verdict(faulty("OffByAbout"), replace(plain(function), about="0.75"), "bf16")
    assert {finding.check for finding in verdict.findings} == {"gradient"}


@pytest.mark.parametrize("strategy", ["deepspeed_zero2", "deepspeed_zero3", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("function", ["dropout", "layer_drop", "recomputed", "lora_on_bf16", "convolutions"])
@pytest.mark.slow
def test_sharded_stacks_pass(rig, function, strategy):
    assert texts(rig.verdict(strategy, plain(function), "bf16")) == []


@pytest.mark.parametrize("function", ["coarse_quantiser", "spikes"])
def test_a_quantiser_does_not_blunt_the_judge(rig, function):
    verdict = rig.verdict("native_amp", plain(function), "bf16")
    assert texts(verdict) == []
    assert verdict.not_judged == [] and verdict.worst_tensor.sensitivity < 0.1


def test_fsdp2_rounding_the_fp32_arguments_of_a_block_is_caught(rig):
    assert texts(rig.verdict("fsdp1", plain("angles_as_an_argument"), "bf16")) == []
    findings = rig.verdict("fsdp2", plain("angles_as_an_argument"), "bf16").findings
    assert {finding.check for finding in findings} == {"gradient"}
    assert texts(rig.verdict(faulty("Fsdp2KeepingArguments"), plain("angles_as_an_argument"), "bf16")) == []


def test_a_stack_may_cast_between_layers_where_plain_pytorch_would_raise(rig):
    assert texts(rig.verdict("fsdp2", plain("fp32_buffer_beside_half_weights"), "bf16")) == []


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_stack_may_store_frozen_weights_in_half(rig, precision):
    assert texts(rig.verdict(faulty("FrozenInHalf"), plain("frozen_in_fp32"), precision)) == []


@pytest.mark.parametrize("strategy", ["deepspeed_zero2", "deepspeed_zero3"])
def test_a_stack_may_keep_in_fp32_what_the_model_lists_or_not(rig, strategy):
    assert texts(rig.verdict(strategy, plain("listed_for_fp32"), "bf16")) == []


def test_a_bf16_model_passes_only_where_the_stack_makes_masters(rig):
    assert texts(rig.verdict("deepspeed_zero2", plain("all_in_bf16"), "bf16")) == []
    findings = rig.verdict("native_amp", plain("all_in_bf16"), "bf16").findings
    assert {finding.signature for finding in findings} == {("master_dtype",)}
    assert "the model arrives so" in findings[0].message


def test_declared_rounding_of_buffers_passes_and_states_its_cost(rig):
    verdict = rig.verdict(faulty("DeclaresRoundedBuffers"), "llama_long", "bf16")
    assert texts(verdict) == []
    (note,) = verdict.notes
    assert "rounds the buffer blocks.0.attention.frequencies and 1 more to bf16, which moves the gradient by" in note
    assert rig.verdict("native_amp", "llama", "bf16").notes == []


def test_near_ties_that_fall_otherwise_raise_no_alarm(rig):
    (case,) = rig.cases(faulty("RoutesOtherwise"), [replace(BY_NAME["experts"], steps=3)], ["bf16"])
    for seed in range(6):
        verdict = rig.judge(replace(case, seed=seed))
        assert [each for each in texts(verdict) if not each.startswith("precision")] == []
        assert any("near ties" in note for note in verdict.notes)


@pytest.mark.parametrize("strategy", ["OneTensorOff", "OneTensorOffUnderAutocast"])
@pytest.mark.parametrize("scenario", ["llama_long", "experts"])
@pytest.mark.slow
def test_the_stated_factor_on_the_worst_tensor_is_caught(rig, scenario, strategy):
    correct = "apex_o2" if strategy == "OneTensorOff" else "native_amp"
    worst = rig.verdict(correct, scenario, "bf16").worst_tensor
    assert worst.sensitivity < 0.25
    wrong = replace(BY_NAME[scenario], about=f"{1 - worst.sensitivity} {worst.name}")
    (finding,) = rig.verdict(faulty(strategy), wrong, "bf16").findings
    assert (finding.check, finding.parameter) == ("gradient", worst.name)
    assert "of this tensor's true gradient" in finding.message


@pytest.mark.parametrize(
    ("function", "strategies"), [("hf_llama", "fsdp1"), ("hf_mixtral", "native_amp,fsdp2"), ("hf_resnet", "fsdp2")]
)
@pytest.mark.slow
def test_hugging_face_models_pass(tmp_path, function, strategies):
    options = [f"--workload={MODELS}:{function}", f"--strategy={strategies}", "--precision=bf16", "--steps=2"]
    result = launch.run(tmp_path, *options, *launch.only("model_plain"))
    assert result.code == 0, result.output
    for case in result.cases.values():
        worst = case["worst_tensor"]
        assert case["sensitivity"] < 0.1 and worst["sensitivity"] < (1 if function == "hf_resnet" else 0.25)
        assert f"on its worst tensor, {worst['name']}" in " ".join(result.output.split())


@pytest.mark.slow
def test_underflow_inside_fused_attention_raises_no_alarm(rig):
    unscaled = replace(BY_NAME["llama_long"], steps=1, scaling=Scaling(initial=1.0))
    assert texts(rig.verdict("native_amp", unscaled, "fp16")) == []
