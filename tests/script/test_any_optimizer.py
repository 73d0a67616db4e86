"""An optimizer of any class is tried on clones: it has to follow its gradient downhill, and to apply its decay."""

import pytest

from tests.support.loops import STEP, line_of, write_loop
from tests.support.scripts import check_warm

pytestmark = pytest.mark.slow
BACKWARD = "loss_of(model, batch).backward()"
HALF = "model.bfloat16().parameters()"
RIGHT = {
    "Lion": "Lion(weights)",
    "a decay that it keeps for itself": "Lion(weights, 'own decay')",
    "noise": "Lion(weights, 'noise')",
    "an ascent that is declared": "Lion(weights, 'uphill', maximize=True)",
    "a frozen group": "Lion([{'params': weights[:2], 'frozen': True}, {'params': weights[2:]}])",
    "a decay too small for fp32": "Lion(weights, lr=1e-5, weight_decay=1e-5)",
    "Kahan's summation on half weights": f"Lion({HALF}, 'Kahan', lr=2e-4)",
}
WRONG = {
    "a name that is bound anew": ("Lion(weights, 'rebinds')", "never_moves"),
    "a write to a copy": ("Lion(weights, 'copies')", "never_moves"),
    "a momentum that is never fed": ("Lion(weights, 'stale')", "never_moves"),
    "a wrong sign": ("Lion(weights, 'uphill')", "climbs"),
    "a wrong sign under noise": ("Lion(weights, 'uphill', 'noise')", "climbs"),
    "a decay that is dropped": ("Lion(weights, 'lost decay')", "decay_ignored"),
    "a rate that is read once": (
        "(schedule := torch.optim.lr_scheduler.StepLR(Lion(weights, 'first rate'), 9)).optimizer",
        "rate_ignored",
    ),
    "half weights": (f"Lion({HALF}, lr=2e-5)", "swallowed"),
}


def check(folder, optimizer, body=(BACKWARD, STEP), more=(), **options):
    before = ["from own_optimizers import Lion", f"optimizer = {optimizer}  # here", *more]
    return check_warm(folder, write_loop(folder, body, before), **{"steps": 2, "strict": True} | options)[0]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_one_is_judged(tmp_path, name):
    result = check(tmp_path, RIGHT[name])
    assert (result.exit_code, "the update of" in result.text) == (0, False), result.text


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_one_fails_with_its_line(tmp_path, name):
    optimizer, signature = WRONG[name]
    result = check(tmp_path, optimizer)
    assert [finding.signature for finding in result.findings] == [(signature,)], result.text
    assert line_of(tmp_path / "train.py") in result.findings[0].text


def test_one_that_moves_only_now_and_then_is_no_fault(tmp_path):
    assert check(tmp_path, "Lion(weights, 'waits')").findings == ()


def test_one_that_no_clone_repeats_is_not_judged(tmp_path):
    result = check(tmp_path, "Lion(weights, 'hidden input', 'uphill')")
    assert (result.exit_code, any("the update of Lion" in each for each in result.not_judged)) == (0, True), result.text


def test_the_clones_leave_the_live_optimizer_alone(tmp_path):
    """One clone has a way to the live weights, and a scheduler has put its own `step` on the optimizer."""
    more = [
        "schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
        "optimizer.update = lambda *_: weights[0].add_(1)",
        "first = weights[0].detach().clone()",
    ]
    body = [BACKWARD, STEP, "assert optimizer.count == step and torch.allclose(weights[0], first + 6 * step)"]
    assert check(tmp_path, "Lion(weights)", body, more).exit_code == 0


def test_an_optimizer_may_differentiate_the_gradients_for_their_curvature(tmp_path):
    body = [
        "loss_of(model, batch).backward(create_graph=True)",
        "gradients = [w.grad for w in weights]",
        "torch.autograd.grad(gradients, weights, [torch.ones_like(each) for each in gradients])",
        STEP,
    ]
    result = check(tmp_path, "Lion(weights)", body)
    assert result.exit_code == 0, result.text
