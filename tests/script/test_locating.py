"""A gradient that nothing explains is traced to the module in whose backward pass it goes wrong."""

import pytest

from tests.support.loops import ADAM, SCALED_STEP, STEP, line_of, write_loop
from tests.support.scripts import check_warm

# A write to `.data` after the forward pass spoils what autograd has saved for one layer, and nothing else.
SPOIL = [
    "saved = {}",
    "for at, layer in enumerate(model): layer.register_forward_pre_hook(lambda _, x, at=at: saved.update({at: x[0]}))",
    "layers, model = model, lambda x: layers(x)  # here",
    ADAM,
]


@pytest.mark.parametrize(("layer", "name"), [(1, "layers.1 (GELU)"), (3, "layers.3 (LayerNorm)")])
def test_the_module_is_named_with_its_line(tmp_path, layer, name):
    body = ["loss = scaler.scale(half_loss(batch))", f"saved[{layer}].data.neg_()", "loss.backward()", SCALED_STEP]
    script = write_loop(tmp_path, body, SPOIL)
    result, _ = check_warm(tmp_path, script)
    assert f"the backward pass of {name} at {line_of(script)}" in result.findings[0].text, result.text


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "raise RuntimeError"])
def test_the_finding_stands_without_a_place_if_the_next_step_shows_none(tmp_path, ending):
    body = [
        "loss = loss_of(model, batch)",
        "if step == 1: saved[1].data.neg_()",
        f"else: {ending}",
        "loss.backward()",
        STEP,
    ]
    result, _ = check_warm(tmp_path, write_loop(tmp_path, body, SPOIL))
    assert (result.exit_code, "goes wrong in" in result.text) == (1, False), result.text
