"""How a script's loss is taken apart, what was promised for it, and when the script is stopped."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from halfcheck import Promise, ScalerState
from halfcheck.judge.script import objective
from halfcheck.record.step import BackwardPass, Loss, Setup
from halfcheck.script.probe import losses
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.stop_rule import StopRule

TARGETS = torch.tensor([0, 1, -100, 2])


def taken_apart(function, count=None):
    recorder = ScriptRecorder(Frameworks(), Setup())

    def scaled(x):
        recorder.scaling = True
        x, recorder.scaling = x * torch.tensor(1024.0), False
        return x

    with recorder:
        loss = function(torch.ones(4, 3, requires_grad=True).tanh(), scaled)
    root = recorder.value_of(loss)
    return losses.take_apart(recorder.tape(root).operators, root, 0.0, recorder.origins, lambda _: False, None, count)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, _: F.cross_entropy(x, TARGETS) / 4, {"own_weight": 0.25, "own_divisors": [4], "targets": 3}),
        (lambda x, _: x.sum() / torch.tensor(7.0), {"own_weight": 1, "reductions": ["mean"]}),
        (lambda x, _: 0.5 * F.mse_loss(x, x * 0, reduction="sum"), {"own_weight": 0.5, "reductions": ["sum"]}),
        (lambda x, _: x.mean() / 4 + x.square().mean() / 4, {"own_weight": 1, "own_factors": [0.25, 0.25]}),
        (lambda x, scaled: scaled(x.mean()) / 2, {"scale": 1024, "factor": 1024, "own_weight": 0.5}),
        (lambda x, scaled: scaled(x).mean(), {"scale": 1024, "partly_scaled": False}),
        (lambda x, scaled: scaled(x.mean()) + scaled(x.sum()), {"factor": 1024, "partly_scaled": False}),
        (lambda x, scaled: scaled(x.mean()) + x.sum(), {"partly_scaled": True}),
    ],
)
def test_a_loss_is_taken_apart(function, expected):
    loss = taken_apart(function)
    assert {key: getattr(loss, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("function", "counted"),
    [
        (lambda x, _: x.sum() / 37, True),
        (lambda x, _: (x / torch.tensor(37)).sum(), True),
        (lambda x, _: (x / 37).tanh().mean(), False),
        (lambda x, _: x.sum() / 36, False),
    ],
)
def test_dividing_by_the_count_is_told_from_other_divisions(function, counted):
    assert taken_apart(function, count=37).counted == counted


def weights(promise, *ranks, **loss):
    def record(targets):
        passes = [
            BackwardPass("", Loss(0, reductions=["mean"], targets=n, **loss), promise, False, False) for n in targets
        ]
        return SimpleNamespace(passes=passes, managed=False)

    return objective.promised([record(targets) for targets in ranks])


def test_the_promised_weights():
    assert weights(None, [1, 3], factor=512, scale=1024) == [[0.5, 0.5]]
    assert weights(Promise(by=""), [1, 3]) == [[0.5, 0.5]]
    assert weights(Promise(by="", weight=0.25), [1, 3]) == [[0.25, 0.25]]
    assert weights(Promise(by="", over_tokens=True), [1, 3], [2, 2]) == [[0.25, 0.75], [0.5, 0.5]]
    assert weights(Promise(by="", over_tokens=True, across_ranks=True), [1], [3]) == [[0.5], [1.5]]
    assert weights(Promise(by=""), [1, 3], own_factors=[0.5]) == [[1, 1]]


def test_a_count_may_include_one_shifted_target_of_each_row_and_no_more():
    assert weights(Promise(by="", over_tokens=True, count=10, rows=1), [4, 4], counted=True) == [[1, 1]]
    assert weights(Promise(by="", over_tokens=True, count=16, rows=1), [4, 4], counted=True) == [[2, 2]]


def paced(skips=(), interval=None, waiting=(), idle=0):
    """Return what is provoked on each step that a script gets to take."""
    pace, provoked, steps = StopRule(2, provoking=True), None, []
    while True:
        steps.append(provoked)
        record = SimpleNamespace(
            optimizer=0,
            skipped=len(steps) in skips or provoked == "overflow",
            groups=[SimpleNamespace(lr=0.1 * (len(steps) > idle))],
            passes=[SimpleNamespace(has_injected_inf=provoked == "overflow")],
            scaler=ScalerState(name="", scale=1, interval=interval),
            weights=SimpleNamespace(waiting=waiting),
        )
        if not (order := pace.after([record])):
            return steps
        provoked = order.provoke


def test_only_steps_that_change_something_count():
    assert (len(paced()), len(paced(skips=(1, 2))), len(paced(idle=1))) == (2, 4, 3)


def test_a_growth_is_provoked_until_its_step_is_taken():
    assert paced(interval=2000) == [None, None, "growth", "overflow", None]
    assert paced(interval=2000, skips=(3,)) == [None, None, "growth", "growth", "overflow", None]


def test_nothing_is_waited_for_without_end():
    assert (len(paced(waiting=["there"])), len(paced(skips=range(1000))), len(paced(idle=1000))) == (9, 64, 6)
