"""A custom backward pass is held against its own forward pass."""

import pytest

from tests.fixtures.scripts.kernels import CHOICES, PAIRS, UNUSUAL
from tests.support.loops import SCALED_STEP, STEP, write_loop
from tests.support.scripts import check_warm

BACKWARD = "loss_of(model, batch).backward()"
FAULTS = ("only the first row's gradient", "a gradient that is worked out early")


def check(folder, name, wrong=False, body=(BACKWARD, STEP), before=(), **options):
    setup = [
        "import kernels",
        f"kernels.WRONG = {wrong}",
        "gain = nn.ParameterList([torch.ones(33)])",
        f"layer = (kernels.PAIRS | kernels.CHOICES | kernels.UNUSUAL)[{name!r}]",
        "def with_kernel(module, _, x):",
        "    with torch.autocast('cpu', enabled=False): return layer(x.float(), gain[0])",
        "model[0].register_forward_hook(with_kernel)",
        "optimizer = torch.optim.AdamW([*weights, *gain])",
        *before,
    ]
    return check_warm(folder, write_loop(folder, body, setup), strict=True, **{"steps": 1} | options)[0]


def signatures(findings):
    return {name for finding in findings for name in finding.signature}


@pytest.mark.parametrize("name", PAIRS | UNUSUAL)
def test_a_right_kernel_is_judged_and_nothing_is_said(tmp_path, name):
    result = check(tmp_path, name)
    assert (result.exit_code, "kernels.py" in result.text, "backward pass of" in result.text) == (0, False, False), (
        result.text
    )


@pytest.mark.parametrize("name", PAIRS)
def test_a_wrong_one_is_named_with_its_line(tmp_path, name):
    result = check(tmp_path, name, wrong=True)
    expected = ({"wrong_backward"}, set()) if name in FAULTS else (set(), {"backward_differs"})
    assert (signatures(result.findings), signatures(result.warnings)) == expected, result.text
    assert "kernels.py:" in (*result.findings, *result.warnings)[0].text


@pytest.mark.parametrize("name", CHOICES)
def test_a_gradient_that_is_shaped_on_purpose_is_a_stated_choice(tmp_path, name):
    result = check(tmp_path, name)
    assert (result.exit_code, "Stated, and no fault: - Kernel at" in " ".join(result.text.split())) == (0, True), (
        result.text
    )


def test_a_kernel_that_is_right_only_for_the_gradient_that_it_gets_earns_a_warning(tmp_path):
    body = ["kernels.fused_loss(model[0](batch[0]), gain[0], kernels.TARGETS).backward()", STEP]
    result = check(tmp_path, "a symmetric matrix", wrong=True, body=body)
    assert (signatures(result.findings), signatures(result.warnings)) == (set(), {"backward_differs"}), result.text
    assert "for a random incoming gradient" in result.warnings[0].text


def test_a_kernel_that_ignores_the_loss_scale_is_one_finding(tmp_path):
    body = ["scaler.scale(half_loss(batch)).backward()", SCALED_STEP]
    result = check(tmp_path, "a gradient that is worked out early", wrong=True, body=body, provoke=False)
    assert (signatures(result.findings), result.warnings) == ({"unscaled_loss"}, ()), result.text


def test_a_kernel_that_needs_other_ranks_is_judged_with_them_and_nothing_hangs(tmp_path):
    before = [
        "join_ranks()",
        "def total(x): torch.distributed.all_reduce(x := x.clone()); return x",
        "summed = kernels.kernel(lambda x: x + 0 * total(x), lambda g, *_: total(g) / RANKS, 'Summed')",
        "layer = lambda x, weight: summed(x * weight)",
        "for w in (*weights, *gain): torch.distributed.broadcast(w.data, 0)",
    ]
    body = [BACKWARD, "for w in (*weights, *gain): torch.distributed.all_reduce(w.grad); w.grad /= RANKS", STEP]
    result = check(tmp_path, "reversal", body=body, before=before, world_size=2, timeout=60)
    assert [each.signature for each in result.findings] == [("wrong_collective",)], result.text
    assert "Summed.backward" in result.findings[0].text


def test_a_checkpoint_that_is_handed_a_lambda_and_its_weights_is_no_kernel(tmp_path):
    before = [
        "class Checkpoint(torch.autograd.Function):",
        "    @staticmethod",
        "    def forward(ctx, block, x, weight):",
        "        ctx.block, ctx.x, ctx.weight = block, x, weight",
        "        return block(x)",
        "    @staticmethod",
        "    def backward(ctx, gradient):",
        "        with torch.enable_grad(): result = ctx.block(x := ctx.x.detach().requires_grad_())",
        "        return None, *torch.autograd.grad(result, (x, ctx.weight), gradient)",
        "layer = lambda x, weight: Checkpoint.apply(lambda y: y.sin() * gain[0], x, weight)",
    ]
    result = check(tmp_path, "reversal", before=before)
    assert (result.exit_code, "Checkpoint" in result.text) == (0, False), result.text


def test_a_kernel_with_a_state_of_its_own_is_not_judged_and_not_blamed(tmp_path):
    before = [
        "seeds = [0]",
        "mask = lambda: torch.rand(8, 33, generator=torch.Generator().manual_seed(seeds[0])) > 0.3",
        "def drop(x): seeds[0] += 1; return x * mask()",
        "layer = kernels.of_input(kernels.kernel(drop, lambda g, *_: g * mask()))",
    ]
    body = ["scaler.scale(half_loss(batch)).backward()", SCALED_STEP]
    result = check(tmp_path, "reversal", body=body, before=before, provoke=False)
    assert (result.findings, any("pass of Kernel is right" in each for each in result.not_judged)) == ((), True)


@pytest.mark.parametrize(("factor", "warnings"), [(1, set()), (2, {"backward_differs"})])
def test_a_kernel_that_reads_a_half_copy_in_place_of_its_weight_is_tried_as_if_it_read_the_weight(
    tmp_path, factor, warnings
):
    before = [
        "class Product(torch.autograd.Function):",
        "    @staticmethod",
        "    def forward(ctx, x, weight, half): ctx.save_for_backward(x); return (x.bfloat16() @ half).float()",
        "    @staticmethod",
        f"    def backward(ctx, g): return None, {factor} * ctx.saved_tensors[0].t() @ g, None",
        "weight = nn.Parameter(torch.randn(9, 2**14))",  # so that its copy goes to a file
        "optimizer = torch.optim.AdamW([weight])",
    ]
    body = ["Product.apply(batch[0], weight, weight.detach().bfloat16()).square().mean().backward()", STEP]
    result = check_warm(tmp_path, write_loop(tmp_path, body, before), steps=1)[0]
    assert (signatures(result.warnings), "estimator" in result.text) == (warnings, False), result.text
