"""How a script's loss is taken apart."""

import pytest
import torch
import torch.nn.functional as F

from halfcheck.script.probe import losses
from tests.support.recorders import script_recorder

TARGETS = torch.tensor([0, 1, -100, 2])


def taken_apart(function, count=None):
    recorder = script_recorder()

    def scaled(x):
        with recorder.scaling_loss():
            return x * torch.tensor(1024.0)

    with recorder:
        loss = function(torch.ones(4, 3, requires_grad=True).tanh(), scaled)
    root = recorder.value_of(loss)
    return losses.take_apart(
        recorder.tape_of(root),
        recorder.provenance,
        value=0.0,
        is_framework_module=lambda _: False,
        target_count=count,
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, _: F.cross_entropy(x, TARGETS) / 4, {"own_weight": 0.25, "own_divisors": [4], "targets": 3}),
        (lambda x, _: x.sum() / torch.tensor(12.0), {"own_weight": 1, "reductions": ["mean"]}),
        (lambda x, _: x.sum() / 7, {"reductions": ["sum"], "sum_is_divided": True}),
        (lambda x, _: (x[:, 0] * (TARGETS > 0)).sum() / 2 / 5, {"own_weight": 0.2, "reductions": ["mean"]}),
        (lambda x, _: F.cross_entropy(x, TARGETS, reduction="none").sum() / 3, {"reductions": ["mean"]}),
        (lambda x, _: torch.stack([x.mean(), x.sum()]).mean(), {"totals": [[6.0, 2.0], [0.5]]}),
        (lambda x, _: 0.5 * F.mse_loss(x, x * 0, reduction="sum"), {"own_weight": 0.5, "reductions": ["sum"]}),
        (lambda x, _: x.mean() / 4 + x.square().mean() / 4, {"own_weight": 1, "own_factors": [0.25]}),
        (lambda x, _: x.mean() + 0.5 * x.square().mean(), {"own_factors": []}),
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
    assert taken_apart(function, count=37).divided_by_count == counted
