"""The strategies that share a model among their ranks pass, and their broken twins do not."""

import runpy
import sys

import pytest

from halfcheck.errors import BadInput
from halfcheck.suite.options import Options
from halfcheck.suite.reading import copies
from halfcheck.suite.recording.observer import Observation
from halfcheck.suite.recording.records import RankState
from halfcheck.suite.session import Session
from tests.support.paths import ROOT, STRATEGIES
from tests.support.rig import Rig

CASES = [
    ("tensor_parallel", "tied_weights", "bf16"),
    ("fsdp2_tensor_parallel", "clip_accumulated", "fp16"),
    ("fsdp2_hybrid", "one_element", "fp16"),
    ("pipelining", "clip_growth_overflow", "fp16"),
    ("pipelining", "resume_adam", "bf16"),
    ("lightning_model_parallel", "window_short", "bf16"),
    ("deepspeed_pipeline", "tied_weights", "bf16"),
    ("deepspeed_autotp", "one_element", "fp16"),
]


@pytest.fixture(scope="module")
def four_ranks():
    with Rig(ranks=4) as shared:
        yield shared


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "scenario", "precision"), CASES)
def test_two_replicas_of_a_shared_model_pass(four_ranks, strategy, scenario, precision):
    verdict = four_ranks.verdict(strategy, scenario, precision)
    assert [str(finding) for finding in verdict.findings] == []
    assert {"gradient", "update", "ranks"} <= verdict.ran


@pytest.mark.parametrize(
    ("broken", "scenario", "signature"),
    [
        ("EachStageItsOwnNorm", "clip_active", "unexplained"),
        ("EachStageItsOwnScaler", "one_element", "scale_differs"),
        ("LeavesOutAMicroBatch", "exact_sgd", "unexplained"),
        ("NotTiedAgain", "tied_weights", "untied"),
    ],
)
def test_a_mistake_in_sharing_is_found(rig, broken, scenario, signature):
    verdict = rig.verdict(f"{STRATEGIES / 'shared_models.py'}:{broken}", scenario)
    assert signature in {name for finding in verdict.findings for name in finding.signature}, verdict.findings


def test_a_replica_that_cannot_exist_is_the_adapters_mistake(rig):
    (finding,) = rig.verdict(f"{STRATEGIES / 'shared_models.py'}:NoSuchReplica", "exact_sgd").findings
    assert finding.check == "run" and "count the replicas from 0" in finding.message


def states_of(*masters):
    """Return the states of ranks that share a model in pairs, with these checksums of one weight."""
    return [
        RankState(1, Observation(replica=rank // 2), {("master", "weight"): digest})
        for rank, digest in enumerate(masters)
    ]


@pytest.mark.parametrize(
    ("masters", "judged"),
    [
        ((1, 2, 1, 2), (1, 2, 1, 2)),
        ((1, 2, 1, 2, 1, 2), (1, 1, 1, 1, 1, 1)),
        ((1, 1, 1, 1, 3, 1), (1, 1, 1, 1, 3, 1)),
    ],
)
def test_only_copies_within_a_replica_may_part_and_only_from_three_replicas_on(masters, judged):
    ranks = states_of(*masters)
    assert copies.set_aside(ranks) == (masters != judged)
    assert tuple(rank.digests["master", "weight"] for rank in ranks) == judged


def test_an_odd_number_of_ranks_is_refused_with_what_to_change():
    with (
        Session(Options(strategy=["pipelining"], device="cpu", world_size=3)) as session,
        pytest.raises(BadInput, match="--world-size has to be a multiple of 2"),
    ):
        session.collect()


def test_the_nightly_plan_shares_models_on_2_4_and_8_ranks_and_runs_the_rest_on_up_to_4(rig, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "ci"), *sys.path])
    tiers = runpy.run_path(str(ROOT / "ci" / "night" / "suite.py"))["tiers"]
    cases = [case for name in ("pipelining", "native_amp") for case in rig.cases(name, ["growth"], ["fp16"])]
    planned = {(case.strategy, size) for _, size, some in tiers(cases, [1, 2, 3, 4], ["own"], True) for case in some}
    assert planned == {("pipelining", size) for size in (2, 4, 8)} | {("native_amp", size) for size in (1, 2, 3, 4)}
