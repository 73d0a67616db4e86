"""Training in fp8 is held against fp32 within fp8's own noise, and a scale that does not fit is a fault."""

import pytest

from tests.support.loops import ADAM, STEP, line_of, write_loop
from tests.support.scripts import check_warm

pytestmark = pytest.mark.slow
LINEAR = [
    "def cast(x, dtype, largest=None):",
    "    limit = torch.finfo(dtype).max",
    "    scale = limit / (largest or x.abs().max())",
    "    return (x.float() * scale).clamp(-limit, limit).to(dtype).float() / scale  # here",
    "class Fp8Linear(torch.autograd.Function):",
    "    @staticmethod",
    "    def forward(ctx, x, weight):",
    "        ctx.x, ctx.weight = cast(x, torch.float8_e4m3fn, INPUT), cast(weight, torch.float8_e4m3fn)",
    "        return ctx.x @ ctx.weight.T",
    "    @staticmethod",
    "    def backward(ctx, gradient):",
    "        gradient = cast(gradient, torch.float8_e5m2, GRADIENT)",
    "        return gradient @ ctx.weight, FACTOR * gradient.T @ ctx.x",
    "model[4].forward = lambda x: Fp8Linear.apply(x, model[4].weight) + model[4].bias",
    "INPUT, GRADIENT, FACTOR = None, None, 1",
    ADAM,
]
BACKWARD = "loss_of(model, batch).backward()"


def check(folder, setting="pass", before=LINEAR):
    return check_warm(folder, write_loop(folder, [setting, BACKWARD, STEP], before), strict=True)[0]


@pytest.mark.parametrize("setting", ["pass", "INPUT = 0.5 if step == 1 else 4.0"])
def test_scales_that_fit_pass_also_after_a_first_guess(tmp_path, setting):
    result = check(tmp_path, setting)
    assert (result.exit_code, "casts to float8_e4m3fn and" in " ".join(result.text.split())) == (0, True), result.text
    assert "Fp8Linear" not in result.text


@pytest.mark.parametrize(("setting", "words"), [("INPUT = 0.5", "cut off"), ("GRADIENT = 1e9", "underflow")])
def test_a_stale_scale_is_a_fault(tmp_path, setting, words):
    result = check(tmp_path, setting)
    assert [finding.signature for finding in result.findings] == [("fp8_scale",)], result.text
    assert words in result.findings[0].text and line_of(tmp_path / "train.py") in result.findings[0].text


def test_the_backward_pass_is_tried_without_the_casts(tmp_path):
    result = check(tmp_path, "FACTOR = 0.9")
    assert [warning.signature for warning in result.warnings] == [("backward_differs",)], result.text


def test_a_wrong_gradient_shows_through_the_noise_of_fp8(tmp_path):
    halve = "(node := torch.autograd.graph.get_gradient_edge(weights[0]).node).register_prehook(lambda g: (g[0] / 2,))"
    assert check(tmp_path, before=[*LINEAR, halve]).findings[0].parameter == "model.0.weight"


def test_a_cast_that_is_passed_straight_through_and_a_complex_weight(tmp_path):
    before = [
        "spectrum = nn.Parameter(torch.randn(17, dtype=torch.cfloat))",
        "rounded = lambda x: x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()",
        "filtered = lambda x: torch.fft.irfft(torch.fft.rfft(x.float()) * spectrum, 33)",
        "model[0].register_forward_hook(lambda _, x, y: filtered(rounded(y)))",
        "optimizer = torch.optim.AdamW([*weights, spectrum])",
    ]
    result = check(tmp_path, before=before)
    assert (result.exit_code, any("imaginary" in each for each in result.not_judged)) == (0, True), result.text
