"""A snapshot tells what a step did to an optimizer's tensors, by the names of the weights that they hold."""

import math

import pytest
import torch

from halfcheck import Shard
from halfcheck.record.step import StateChange
from halfcheck.script.probe.sketches import GradientSketch
from halfcheck.script.probe.snapshot import OptimizerSnapshot
from halfcheck.spec.state_kinds import MASTER
from tests.script.probe.loop import leaf, weight, whole


def snapshot_of(tensor, state):
    return OptimizerSnapshot({tensor: whole(tensor)}, lambda _: state, {tensor: "w"})


def test_a_flat_buffer_is_split_into_the_shards_of_its_weights():
    flat = torch.arange(5.0)
    shape = torch.Size([4])
    shards = [
        Shard("elsewhere", shape, start=0, offset=0, length=0),
        Shard("first", shape, start=1, offset=0, length=3),
        Shard("second", shape, start=0, offset=3, length=2),
    ]
    snapshot = OptimizerSnapshot({flat: shards}, lambda _: {}, {shard.weight: shard.weight for shard in shards})
    gradients = {flat: GradientSketch.of(10 * flat, shards)}
    parts = {key: part.values.tolist() for key, part in snapshot.split_by_shard(gradients).items()}
    assert parts == {("first", 1, 3): [0, 0, 10, 20], ("second", 0, 2): [30, 40, 0, 0]}
    assert snapshot.name_of(flat) == "first"
    flat[4] = -1
    before = snapshot.digests_before()
    assert [key for key, digest in snapshot.digests_now().items() if digest != before[key]] == [("second", 0, 2)]


def test_changes_are_found_in_masters_and_state_but_new_zeros_are_none():
    w = weight().detach()
    state = {}
    snapshot = snapshot_of(w, state)
    state["exp_avg"] = torch.zeros(3)
    assert list(snapshot.changes()) == []
    w[0] = 5
    state["exp_avg"][1] = math.inf
    assert list(snapshot.changes()) == [StateChange(MASTER, "w"), StateChange("exp_avg", "w", is_new=True)]
    assert list(snapshot.non_finite()) == [StateChange("exp_avg", "w")]


@pytest.mark.parametrize(("count", "found"), [(3, []), (4, []), (5, [("w", 5, 4)])])
def test_a_step_count_may_rise_by_one(count, found):
    state = {"step": 3}
    snapshot = snapshot_of(weight(), state)
    state["step"] = count
    assert list(snapshot.overcounted()) == found


@pytest.mark.parametrize(("count", "moment", "name"), [(1, 0.0, "w"), (0, 0.0, None), (1, 0.1, None)])
def test_a_count_of_one_with_zero_moments_is_a_dummy_step(count, moment, name):
    assert snapshot_of(weight(), {"step": count, "exp_avg": torch.full([3], moment)}).dummy_step == name


@pytest.mark.parametrize(
    ("read", "stale"),
    [
        (lambda w: w.bfloat16(), []),
        (lambda w: w.half().float(), []),
        (lambda w: (w + 0.1).bfloat16(), ["w"]),
    ],
)
def test_a_working_copy_must_be_a_cast_of_its_master(read, stale):
    w = weight(0.1, 0.2, 0.3)
    copy = read(w.detach())
    leaves = [leaf(copy, copy, whole(w), steps_before=1)]
    snapshot = snapshot_of(w, {})
    snapshot.compare_with_masters(leaves, last_step=0)
    assert snapshot.stale_weights() == stale
    assert list(snapshot.working_digests) == ["w"]


@pytest.mark.parametrize(("steps_before", "stale"), [(1, []), (0, ["w"])])
def test_a_weight_may_move_after_its_pass_unless_a_step_came_between(steps_before, stale):
    w = weight()
    leaves = [leaf(w, w.detach() + 1, whole(w), steps_before)]
    snapshot = snapshot_of(w, {})
    snapshot.compare_with_masters(leaves, last_step=0)
    assert (snapshot.stale_weights(), snapshot.working_digests) == (stale, {})
