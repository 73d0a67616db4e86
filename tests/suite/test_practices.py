"""Objectives, optimizers that a workload brings, and which adapters are handed the newer scenarios."""

from dataclasses import replace

import pytest
import torch

from halfcheck import BadInput, Policy
from halfcheck.suite.catalog.practices import PRACTICES
from halfcheck.suite.catalog.workloads import user
from tests.support.paths import STRATEGIES, WORKLOADS
from tests.support.rig import BY_NAME, Rig

BROUGHT = WORKLOADS / "brought_optimizers.py"


def signatures(verdict):
    return {f"{each.check}:{'+'.join(each.signature)}" for each in verdict.findings}


@pytest.mark.parametrize(
    ("epoch", "windows"), [(6, [4, 2, 4, 2]), (3, [3, 3, 3, 3]), (9, [4, 4, 1, 4]), (None, [4] * 4)]
)
def test_no_window_spans_two_epochs(epoch, windows):
    scenario = replace(BY_NAME["accumulate_4"], epoch=epoch)
    assert [scenario.window(step) for step in range(1, 5)] == windows


def test_a_subclass_of_a_built_in_adapter_is_handed_only_what_its_released_methods_can_run(rig):
    handed = rig.cases(f"{STRATEGIES / 'pure_half.py'}:InFp32", [*PRACTICES, "setting_bucket_view"])
    assert {case.scenario.name for case in handed} == {
        *("tokens_padded", "idle_steps", "idle_micro_batches", "uneven_shards", "uneven_shards_clipped"),
        *("frequencies", "norm_overflow", "clip_fused"),
    }
    assert [str(finding) for case in handed for finding in rig.judge(case).findings] == []


@pytest.mark.slow
def test_the_stock_trainer_passes_on_padded_rows_only_under_the_objective_that_it_declares(rig):
    (case,) = rig.cases("hf_trainer", ["trainer_tokens"], ["bf16"])
    assert (case.policy.objective, signatures(rig.judge(case))) == ("tokens", set())
    for other in ("batches", "rank_tokens"):
        assert signatures(rig.judge(replace(case, policy=replace(case.policy, objective=other))))


@pytest.mark.slow
def test_a_term_beside_the_cross_entropy_may_be_averaged_but_not_summed(rig):
    assert signatures(rig.verdict("hf_trainer", "trainer_router_loss")) == {"gradient:added_term_summed"}
    mended = f"{STRATEGIES / 'mended_trainer.py'}:AveragesTheRoutersLoss"
    assert signatures(rig.verdict(mended, "trainer_router_loss")) == set()


def test_an_unknown_objective_is_named():
    with pytest.raises(ValueError, match="Policy.objective must be one of"):
        Policy(objective="words")


@pytest.mark.parametrize(
    ("workload", "strategies"),
    [
        ("lion", ["native_amp", "lightning_amp", "deepspeed_zero2"]),
        pytest.param("nadam", ["fsdp1", "fsdp2", "deepspeed_zero3", "hf_trainer"], marks=pytest.mark.slow),
        pytest.param("noisy_lion", ["native_amp"], marks=pytest.mark.slow),
    ],
)
def test_any_optimizer_is_judged(workload, strategies):
    with Rig(workload=f"{BROUGHT}:{workload}") as session:
        for strategy in strategies:
            verdict = session.verdict(strategy, "model_accumulate", "bf16")
            assert (signatures(verdict), verdict.blind) == (set(), False), strategy
        assert signatures(session.verdict(f"{STRATEGIES / 'faulty.py'}:UpdatesTwice", "model_plain", "bf16")) == {
            "update:wrong_master"
        }


@pytest.mark.slow
def test_adafactor_on_flat_partitions_is_another_optimizer():
    with Rig(workload=f"{BROUGHT}:adafactor") as session:
        assert signatures(session.verdict("native_amp", "model_plain", "bf16")) == set()
        assert signatures(session.verdict("deepspeed_zero2", "model_plain", "bf16")) == {"update:wrong_master"}


def test_an_optimizer_that_needs_several_passes_is_refused_with_the_way_forward():
    with pytest.raises(BadInput, match="LBFGS.*halfcheck run"):
        Rig(workload=f"{BROUGHT}:lbfgs")


def test_an_optimizer_without_a_learning_rate_is_told_so():
    with pytest.raises(BadInput, match="has lr=None"):
        user.read_optimizer(torch.optim.Optimizer((model := torch.nn.Linear(1, 1)).parameters(), {"lr": None}), model)
