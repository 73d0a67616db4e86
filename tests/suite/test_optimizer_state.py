"""All that an optimizer keeps is compared. tests/judge/test_broken_strategies.py has ranks that part in it."""

import pytest
import torch

from halfcheck.optimizers.entries import Unreadable, checksum
from tests.support.paths import STRATEGIES, WORKLOADS
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def session():
    with Rig(workload=f"{WORKLOADS / 'brought_optimizers.py'}:nadam") as shared:
        yield shared


def test_an_entry_of_a_brought_optimizer_that_a_checkpoint_loses_is_named(session):
    right = session.verdict("native_amp", "model_resume", "bf16")
    (finding,) = session.verdict(f"{STRATEGIES / 'faulty.py'}:ForgetsMuProduct", "model_resume", "bf16").findings
    assert (right.findings, "resume" in right.ran) == ([], True)
    assert any("only the loaded state is compared" in each for each in right.not_tested)
    assert (finding.check, finding.signature) == ("resume", ("moments_differ",))
    assert "straight after loading, its mu_product differs" in finding.message


def test_a_wrong_gradient_is_placed_under_a_brought_optimizer_too(session):
    (finding,) = session.verdict(f"{STRATEGIES / 'faulty.py'}:HalvesBetweenLayers", "model_plain", "bf16").findings
    assert "; 0.bias is the last weight in the forward pass whose gradient is wrong" in finding.message


def test_a_checksum_goes_by_values_and_not_by_types():
    assert checksum({"betas": (0.5, 2)}) == checksum({"betas": [torch.tensor(0.5), 2.0]})
    assert checksum({"betas": (0.5, 2)}) != checksum({"betas": (2, 0.5)})


def test_an_object_of_an_unknown_class_has_no_checksum():
    with pytest.raises(Unreadable):
        checksum([object()])
