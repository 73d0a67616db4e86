"""torchao's float8 training passes within fp8's own budget, and its broken twins fail."""

import pytest

from tests.support.paths import STRATEGIES


def twin(name):
    return f"{STRATEGIES / 'in_fp8.py'}:{name}"


@pytest.mark.parametrize("scenario", ["fp8_ranges", "fp8_decoder"])
def test_it_passes(rig, scenario):
    verdict = rig.verdict(twin("Float8"), scenario, "bf16")  # through the twins' file, to share their template
    assert [str(finding) for finding in verdict.findings] == []
    assert {"precision", "gradient", "update"} <= verdict.ran
    assert verdict.sensitivity < 0.1


@pytest.mark.parametrize(
    ("name", "scenario", "signature", "says"),
    [
        ("StaleScale", "fp8_ranges", "fp8_scale", "are cut off"),
        ("SaturatingScale", "fp8_clip", "fp8_scale", "are cut off"),
        ("UnscaledGradients", "fp8_small_gradients", "fp8_scale", "underflow"),
        ("ConvertsOneLayer", "fp8_clip", "compute_dtype", "casts to no fp8"),
        ("ConvertsEveryLayer", "fp8_decoder", "compute_dtype", "not declared"),
        ("GradientsInE4m3", "fp8_clip", "compute_dtype", "expected float8_e5m2"),
        ("OffByATenth", "fp8_sgd", "unexplained", "of the true gradient"),
    ],
)
def test_a_broken_twin_fails(rig, name, scenario, signature, says):
    findings = rig.verdict(twin(name), scenario, "bf16").findings
    assert any(each.signature == (signature,) and says in each.message for each in findings), list(map(str, findings))
