"""TF32 is read and suspended, whichever of torch's two interfaces a program has set it with."""

import pytest
import torch

from halfcheck.tensors import tf32

backends = torch.backends
SETTINGS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv]


def precisions():
    return [setting.fp32_precision for setting in SETTINGS]


@pytest.fixture(autouse=True)
def torch_defaults():
    backends.cudnn.allow_tf32 = True  # an earlier test that judged a case in this process has turned it off
    before = precisions()
    yield
    backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for setting, precision in zip([*SETTINGS, backends.mkldnn.rnn], [*before, "none"], strict=True):
        setting.fp32_precision = precision


@pytest.mark.parametrize(
    "ask_for_tf32",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(backends, "fp32_precision", "tf32"),
    ],
    ids=["old flag", "new for matmul", "new for all"],
)
def test_tf32_is_off_in_the_context_and_as_before_after_it(ask_for_tf32):
    ask_for_tf32()
    before = precisions()
    assert tf32.allowed_on_gpus() == tf32.KINDS
    with tf32.turned_off():
        assert set(precisions()) <= {"none", "ieee"}
        assert not tf32.allowed_on_gpus()
    assert precisions() == before


def test_a_program_that_uses_the_old_flags_can_always_read_them():
    torch.set_float32_matmul_precision("medium")
    with tf32.turned_off():
        assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("highest", False)
    assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("medium", True)
