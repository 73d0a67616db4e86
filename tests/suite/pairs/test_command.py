"""--pairs and --combine, as a user meets them."""

import json
import shlex

import pytest

from halfcheck.errors import BadInput
from halfcheck.report import changes, files
from tests.support import launch
from tests.support.rig import Rig
from two_features import NEEDED

TEN_FAULTS = launch.strategies("two_features.py", "TenFaults")


@pytest.mark.slow
def test_ten_faults_that_each_need_two_features_are_caught_and_shrunk_to_those(tmp_path):
    result = launch.run(tmp_path, *TEN_FAULTS, "-m", "pairs", "--tb=no")
    found = {frozenset(fault["factors"]) for case in result.cases.values() for fault in case["shrunk"]}
    assert result.code == 1
    assert set(map(frozenset, NEEDED)) <= found, result.output
    assert min(map(len, found)) == 2  # so none of them shows with one feature alone
    (coverage,) = files.read(tmp_path / "report")["pairs"]
    assert 0.95 * coverage["pairs"] < coverage["judged"] <= coverage["pairs"]


def test_the_printed_command_repeats_the_shrunk_fault(tmp_path):
    large = "with+mlp+adamw+accumulate.short_window+clip_norm+groups-TenFaults-fp16"
    first = launch.run(tmp_path, *TEN_FAULTS, "--combine", large)
    command = next(line for line in first.output.splitlines() if line.startswith("shrunk to accumulate+clip_norm: "))
    again = launch.run(tmp_path, *shlex.split(command.partition(": halfcheck ")[2]))
    assert (first.code, again.code, list(again.cases)) == (1, 1, ["with+accumulate+clip_norm-TenFaults-fp16"])


def test_the_verdict_says_which_pairs_were_not_judged(tmp_path):
    some = ["--strategy=fsdp2", "--precision=bf16", "-m", "pairs", "-k", "slivers and rmsprop"]
    result = launch.run(tmp_path, *some)
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    (coverage,) = report["pairs"]
    left = coverage["not_judged"]["whose cases did not run"]
    assert 0 < coverage["judged"] == coverage["pairs"] - len(left)
    assert "mlp.slivers+rmsprop" not in left and "adam+tied" in left
    assert f"% of {coverage['pairs']:,} pairs judged" in result.output.splitlines()[-1]
    assert "DTensor has no sharding rule for fused SGD" in " ".join(result.output.split())
    assert changes.cases(report, report | {"cases": []}).gone
    covered_otherwise = report | {"cases": [], "pairs": [coverage | {"not_judged": {}}]}
    assert not changes.cases(report, covered_otherwise).gone
    assert changes.cases(report, report | {"cases": [], "pairs": []}).gone


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"combine": ["adam+fusd"]}, r"no value fusd \(did you mean fused"),
        ({"combine": [""]}, "is empty"),
        ({"combine": ["adam", "adam+fusd"]}, "adam.fusd cannot run. native_amp: it has no value fusd"),
        ({"combine": ["adam+momentum"]}, "both values of the factor optimizer"),
        ({"combine": ["rmsprop+fused"]}, "fused does not go with rmsprop"),
        ({"combine": ["hysteresis"], "precision": ["fp16"]}, "does not declare the feature hysteresis"),
        ({"combine": ["adam"], "pairs": True}, "leave out --pairs"),
        ({"pairs": True, "workload": "model.py:make"}, "run --workload without it"),
    ],
)
def test_bad_input_names_its_cause(options, says):
    with pytest.raises(BadInput, match=says), Rig(strategy=["native_amp"], **options) as rig:
        rig.collect()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "fabric", "accelerate", "hf_trainer"])
def test_a_setting_reaches_deepspeed_through_each_framework(tmp_path, framework):
    seeded = launch.strategies("second_faults.py", f"{framework}_deepspeed_zero2__fails_with_round_robin")
    result = launch.run(tmp_path, *seeded, "--precision=bf16", "--combine=adam+round_robin_gradients")
    (case,) = result.cases.values()
    assert [fault["factors"] for fault in case["shrunk"]] == [["round_robin_gradients"]], result.output


@pytest.mark.parametrize(
    "values",
    [
        "mlp+side_loss+evaluation",
        "rmsprop+groups.two_optimizers+resume",
        "rmsprop+resume.weights",
        "adafactor+resume.other_ranks",
    ],
)
def test_right_combinations_pass(values):
    with Rig(strategy=["native_amp"], precision=["fp16"], combine=["mlp", values]) as rig:
        assert [rig.run(case)["findings"] for case in rig.collect()] == [[], []]


@pytest.mark.parametrize(
    ("values", "issue"),
    [
        ("mlp+fused+clip_value+inf+resume.weights", "torch-fsdp-fused-overflow-applied"),
        ("momentum+fused+inf.element+resume", "torch-fsdp-fused-skip-one-rank"),
    ],
)
def test_a_checkpoint_of_a_state_that_a_known_issue_has_spoilt_is_no_further_fault(values, issue):
    with Rig(strategy=["fsdp1"], precision=["fp16"], combine=[values]) as rig:
        (case,) = rig.collect()
        outcome = rig.run(case)
    assert (outcome["status"], list(outcome["known"])) == ("known", [issue])
