"""Loops of other shapes than that of the proof."""

import pytest

from tests.support.loops import ADAM, SCALED_STEP, STEP
from tests.support.two_runs import diff_of_loops

PASS = "loss_of(model, batch).backward()"
IN_FP32 = "F.cross_entropy(model(batch[0]), batch[1])"
PLAIN = [PASS, STEP]
CRITIC = ["critic = nn.Sequential(nn.Linear(5, 16), nn.LeakyReLU(), nn.Linear(16, 1))", "model.eval()", ADAM]
CRITIC += ["other = torch.optim.RMSprop(critic.parameters(), 1e-3)"]
ROUTER = ["model = nn.Linear(9, 64); weights = list(model.parameters())", ADAM]


def outcome(result):
    return result.verdict, result.step, result.stage, result.cause


def adversarial(dtype, weight=1):
    return [
        f"with torch.autocast('cpu', torch.bfloat16, enabled={dtype == 'bf16'}):",
        "    fake = model(batch[0])",
        "    loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(batch[0][:, :5])).mean()",
        "other.zero_grad(); loss.backward(); other.step()",
        f"({weight} * F.softplus(-critic(fake.float())).mean()).backward()",
        STEP,
    ], CRITIC


def test_two_optimizers_that_take_turns_agree_across_precisions(tmp_path):
    result = diff_of_loops(tmp_path, adversarial("fp32"), adversarial("bf16"))
    assert result.verdict == "agree" and result.sensitivity < 0.2, result.text


def test_a_factor_on_the_second_optimizers_loss_is_found(tmp_path):
    result = diff_of_loops(tmp_path, adversarial("fp32"), adversarial("fp32", 1.3))
    assert outcome(result) == ("differ", 1, "loss", "factor"), result.text
    assert all(name.startswith("model.") for name in result.weights)


def test_two_optimizers_on_the_same_passes_are_one_with_two_groups(tmp_path):
    two = [PASS, STEP, "other.step(); other.zero_grad()"]
    before = "optimizer, other = torch.optim.AdamW(weights[:2]), torch.optim.AdamW(weights[2:])"
    assert diff_of_loops(tmp_path, PLAIN, (two, before)).bit_for_bit


def test_an_update_by_hand_agrees_with_an_optimizers(tmp_path):
    by_hand = [PASS, "for weight in weights:", "    weight.data -= 0.1 * weight.grad; weight.grad = None"]
    result = diff_of_loops(tmp_path, (PLAIN, "optimizer = torch.optim.SGD(weights, 0.1)"), (by_hand, ""))
    assert result.verdict == "agree", result.text


def test_a_decay_by_hand_agrees_with_the_optimizers(tmp_path):
    by_hand = [f"{IN_FP32}.backward()", "for weight in weights: weight.data.mul_(1 - 0.01 * 0.1)", STEP]
    one, two = (f"optimizer = torch.optim.AdamW(weights, 0.01, weight_decay={decay})" for decay in (0.1, 0))
    result = diff_of_loops(tmp_path, ([by_hand[0], STEP], one), (by_hand, two))
    assert result.verdict == "agree", result.text


def test_a_warning_that_only_one_run_has_is_shown(tmp_path):
    result = diff_of_loops(tmp_path, PLAIN, [*PLAIN, "model.eval()"])
    assert outcome(result) == ("differ", 2, "loss", "other_dropout") and "Only `two` has this warning" in result.text


def test_a_constant_on_the_loss_is_only_noted(tmp_path):
    result = diff_of_loops(tmp_path, PLAIN, ["(loss_of(model, batch) + 3).backward()", STEP])
    assert result.bit_for_bit and "does not reach the gradient" in " ".join(result.text.split())


def test_clipping_by_hand_agrees_with_torchs(tmp_path):
    by_hand = [
        PASS,
        "norm = torch.cat([weight.grad.flatten() for weight in weights]).norm()",
        "for weight in weights: weight.grad *= min(1, 0.5 / norm)",
        STEP,
    ]
    assert diff_of_loops(tmp_path, [PASS, "clip(weights, 0.5)", STEP], by_hand).verdict == "agree"


@pytest.mark.parametrize(
    "two, expected, words",
    [
        ([PASS, "weights[0].grad.neg_()", STEP], (1, "gradient", "edited_by_hand"), "model.0.weight"),
        (
            ["(loss_of(model, batch) * (math.inf if step == 3 else 1)).backward()", STEP],
            (3, "gradient", "not_finite"),
            "`two` takes a step",
        ),
        (["(8 * loss_of(model, batch)).backward()", STEP], (1, "loss", "sum_of_rows"), "8 times"),
        (
            (PLAIN, "optimizer = torch.optim.Adam(weights, weight_decay=0.01)"),
            (1, "update", "other_settings"),
            "decoupled",
        ),
        ((PLAIN, "optimizer = torch.optim.AdamW(weights, eps=1e-6)"), (1, "update", "other_settings"), "eps is 1e-08"),
        (
            (PLAIN, "optimizer = torch.optim.RMSprop(weights, 1e-3)"),
            (1, "update", "other_optimizer"),
            "Adam and RMSprop",
        ),
        ([*PLAIN, "optimizer.state[weights[0]]['exp_avg'].zero_()"], (2, "optimizer state", "unexplained"), "exp_avg"),
    ],
)
def test_a_difference_is_named(tmp_path, two, expected, words):
    result = diff_of_loops(tmp_path, PLAIN, two)
    assert outcome(result) == ("differ", *expected), result.text
    assert words in " ".join(result.text.split())


def test_clipping_by_another_norm_is_named(tmp_path):
    result = diff_of_loops(tmp_path, [PASS, "clip(weights, 0.1)", STEP], [PASS, "clip(weights, 0.1, 1)", STEP])
    assert outcome(result) == ("differ", 1, "clipping", "other_norm"), result.text


def test_a_schedule_by_hand_is_found_to_run_at_another_pace(tmp_path):
    one, two = ([f"optimizer.param_groups[0]['lr'] = 1e-4 * step * {pace}", *PLAIN] for pace in (1, 2))
    assert outcome(diff_of_loops(tmp_path, one, two)) == ("differ", 1, "learning rate", "other_pace")


def test_other_frozen_weights_are_another_start(tmp_path):
    frozen = ["weights[0].requires_grad_(False)", "optimizer = torch.optim.AdamW(weights[1:])"]
    result = diff_of_loops(tmp_path, (PLAIN, frozen), (PLAIN, [*frozen, "weights[0].mul_(1.5)"]))
    assert outcome(result) == ("differ", 1, "start", "other_start") and result.weights == ("model.0.weight",)


def test_choices_that_rounding_has_tipped_are_no_difference(tmp_path):
    def routed(dtype):
        return [
            f"with torch.autocast('cpu', torch.bfloat16, enabled={dtype == 'bf16'}):",
            "    scores = model(batch[0]) + 100",
            "scores.float().topk(2).values.mean().backward()",
            STEP,
        ], ROUTER

    assert outcome(diff_of_loops(tmp_path, routed("fp32"), routed("bf16"))) == (
        "not comparable",
        None,
        None,
        "near_ties",
    )


def test_noise_on_the_rows_is_no_other_data(tmp_path):
    noisy = ["loss_of(model, (batch[0] + torch.randn_like(batch[0]), batch[1])).backward()", STEP]
    result = diff_of_loops(tmp_path, (noisy, ["model.eval()", ADAM]), (noisy, ["model.eval(); torch.rand(3)", ADAM]))
    assert result.cause == "other_draws" and result.exit_code == 5, result.text


def test_provoked_steps_are_left_out(tmp_path):
    scaled = ["scaler.scale(half_loss(batch)).backward()", SCALED_STEP]
    result = diff_of_loops(tmp_path, scaled, [f"{IN_FP32}.backward()", STEP], provoke=True)
    assert result.verdict == "agree" and "over 4 steps" in " ".join(result.text.split()), result.text


def test_a_run_with_a_fault_of_its_own_is_said_to_have_one(tmp_path):
    result = diff_of_loops(tmp_path, PLAIN, [PASS, "optimizer.step()"])
    assert outcome(result)[:2] == ("differ", 2) and "`two` has a fault of its own" in result.text
