"""What the judge cannot see is never a pass, and what it did not try is said."""

from dataclasses import replace
from functools import cache

import pytest

from halfcheck import Scaling
from halfcheck.issues.matching import Issue
from halfcheck.suite import trial
from tests.support import launch
from tests.support.paths import STRATEGIES, WORKLOADS
from tests.support.rig import BY_NAME

OWN = WORKLOADS / "own_workloads.py"
NEVER_MOVES = f"{STRATEGIES / 'faulty.py'}:NeverMoves"


@cache
def fitted(function):
    return trial.fit(f"{OWN}:{function}", "cpu", 2, 2, 0, 2)


def outcome(rig, strategy, scenario, precision="bf16"):
    (case,) = rig.cases(strategy, [scenario], [precision])
    return rig.run(case)


def pure(name):
    return f"{STRATEGIES / 'pure_half.py'}:{name}"


@pytest.mark.parametrize("function", ["warming_up", "one_cycle", "warming_up_by_hand"])
def test_a_warm_up_does_not_hide_weights_that_never_move(rig, function):
    plain = fitted(function).scenarios[0]
    assert plain.optimizer.lr == 0.01
    assert outcome(rig, "native_amp", plain)["status"] == "passed"
    assert outcome(rig, NEVER_MOVES, plain)["checks"]["update"] == "failed"


@pytest.mark.parametrize("strategy", ["native_amp", NEVER_MOVES], ids=["right", "wrong"])
def test_a_run_with_no_visible_update_has_no_verdict(rig, strategy):
    result = outcome(rig, strategy, fitted("rate_too_small_to_see").scenarios[0])
    assert (result["status"], result["checks"]) == ("skipped", {})
    assert result["reason"].startswith("no verdict: no update was large enough")


@pytest.mark.parametrize(
    "scenario", ["sgd", "adam", "adamw_groups", "strong_decay", "clip_active", "resume_adam", "llama"]
)
@pytest.mark.parametrize("strategy", ["Pure", "InFp32", "Stochastic", "Kahan"])
def test_a_correct_stack_without_masters_passes(rig, strategy, scenario):
    result = outcome(rig, pure(strategy), scenario)
    assert (result["status"], result["findings"]) == ("passed", [])


def test_the_share_of_updates_that_rounding_swallowed_rises_as_the_rate_falls(rig):
    adam = BY_NAME["adam"]
    scenarios = [replace(adam, optimizer=replace(adam.optimizer, lr=lr)) for lr in (2**-4, 2**-12)]
    large, small = (outcome(rig, pure("Pure"), each)["swallowed"] for each in scenarios)
    assert large < 0.1 and 0.5 < small < 1
    assert outcome(rig, "native_amp", adam)["swallowed"] is None


def test_optimizer_state_that_no_rule_covers_is_named(rig):
    assert outcome(rig, pure("Kahan"), "adam")["not_tested"] == ["optimizer state that no rule covers: compensation"]
    assert outcome(rig, pure("Pure"), "adam")["not_tested"] == []


def test_the_hooks_of_a_lightning_module_that_never_run_are_named():
    (gap,) = fitted("a_lightning_module").not_tested
    assert gap.endswith("never run here: configure_optimizers, on_before_optimizer_step")


def test_features_that_an_adapter_did_not_declare_are_listed(tmp_path):
    result = launch.run(tmp_path, *launch.strategies("faulty.py", "NoFeatures"), *launch.only("adam"))
    gaps = " ".join(result.output.partition("Not tested:")[2].split())
    assert result.code == 0, result.output
    assert "Not declared by NoFeatures: clipping by norm (clip_norm)" in gaps
    assert "(scheduler)" in gaps and "(resume)" in gaps


def test_a_group_at_rate_zero_and_decay_that_half_cannot_show_are_named(rig):
    assert fitted("a_group_at_zero").not_tested == [
        "the update of 2 tensors whose group has a rate of 0, such as 0.weight"
    ]
    result = outcome(rig, pure("Pure"), fitted("many_weights_near_zero").scenarios[0])
    assert result["not_tested"] == ["weight decay, which is too faint to show in half weights"]


def test_compensation_may_outweigh_a_weight_that_lands_near_zero(rig):
    scenario = replace(fitted("many_weights_near_zero").scenarios[0], steps=6)
    assert outcome(rig, pure("Kahan"), scenario)["findings"] == []


@pytest.mark.parametrize(
    ("function", "name", "strategy", "issue"),
    [
        ("fused_adamw", "model_inf", "accelerate", "accelerate-fused-skip-unreported"),
        ("fused_sgd", "model_overflow", "native_amp", "torch-fused-sgd-first-overflow"),
    ],
)
def test_a_known_issue_is_matched_by_what_a_users_scenario_contains(rig, function, name, strategy, issue):
    (scenario,) = (each for each in fitted(function).scenarios if each.name == name)
    result = outcome(rig, strategy, scenario, "fp16")
    assert (result["status"], list(result["known"])) == ("known", [issue])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("scenario", "tensor"), [("exact_sgd", "layers.0.weight"), ("llama", "norm.weight")])
def test_a_known_factor_excuses_no_tensor_that_is_wrong_in_another_way(rig, scenario, tensor, precision):
    issue = Issue("factor", "", "torch", ("gradient:unexplained",), ratio=(0.85, 0.95))
    for about, excused in (("", True), (tensor, False)):
        seeded = replace(BY_NAME[scenario], about=about)
        (finding,) = rig.verdict(f"{STRATEGIES / 'faulty.py'}:TenPercentOff", seeded, precision).findings
        assert 0.85 < finding.ratio < 0.95 and issue.covers(finding, "unexplained") == excused


def test_an_update_that_a_known_issue_makes_too_small_to_see_is_not_taken_for_a_skip(rig):
    near_overflow = replace(BY_NAME["tiny_updates"], scaling=Scaling(initial=2.0**16))
    result = outcome(rig, "deepspeed_zero0", near_overflow, "fp16")
    assert (result["status"], list(result["known"])) == ("known", ["deepspeed-stage0-unscaled-loss"])
    assert outcome(rig, NEVER_MOVES, near_overflow, "fp16")["status"] == "failed"
