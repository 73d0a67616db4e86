"""The comparison of an applied gradient with the true one, on a reference whose noise is known."""

import math
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfcheck.errors import NoReference
from halfcheck.judge.gradient.comparison import Comparison, Hypothesis
from halfcheck.optimizers.rule import Recovered
from halfcheck.replay.interface import Result
from halfcheck.spec.expectations import Expectations
from halfcheck.tensors.store import TensorStore

EXPECTED = Expectations(dtype=torch.bfloat16)
SEEDS = st.integers(0, 10_000)


class Gaussian:
    """Gives each tensor a relative error of its own size."""

    def __init__(self, seed, errors=(0.01, 0.05)):
        torch.manual_seed(seed)
        self.true, self.errors = {"sharp": torch.randn(400), "blunt": torch.randn(60)}, errors

    def noisy(self, name):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        pairs = zip(self.true.items(), self.errors, strict=True)
        return {key: x + error * torch.randn(x.shape, generator=generator) for (key, x), error in pairs}

    def run(self, noise=None, scale=1.0, kept=None):
        return Result(TensorStore(self.noisy(noise.seed) if noise else self.true), 0.0, {}, set(), set(), False, False)


def compare(reference, applied, exact=False):
    recovered = {name: Recovered(value, 1e-9) for name, value in applied.items()}
    return Comparison(
        EXPECTED, reference, 1, reference.run(), recovered, 1.0, None, exact, lambda _: None, lambda: False
    )


def passes(comparison, hypothesis=None):
    return comparison.settle(lambda: comparison.fit(hypothesis or Hypothesis(None)).used)


@given(SEEDS)
def test_a_draw_from_the_noise_passes(seed):
    reference = Gaussian(seed)
    assert passes(compare(reference, reference.noisy(f"real {seed}")))


@given(SEEDS, st.floats(0.1, 10))
def test_the_ratio_is_the_factor_and_only_the_hypothesis_of_that_factor_holds(seed, factor):
    reference = Gaussian(seed)
    comparison = compare(reference, {name: x.double() * factor for name, x in reference.true.items()})
    fit = comparison.fit(Hypothesis(None))
    assert [fit.ratio, *fit.tensor_ratios] == pytest.approx([factor] * 3)
    assert passes(comparison, Hypothesis(None, factor))
    assert comparison.fit(Hypothesis(None, 2 * factor)).used > 1


@given(SEEDS, st.floats(0.01, 100))
def test_clipping_by_norm_is_what_torch_does(seed, limit):
    reference = Gaussian(seed)
    weights = {name: torch.zeros_like(x) for name, x in reference.true.items()}
    for name, x in reference.noisy("real").items():
        weights[name].grad = x
    torch.nn.utils.clip_grad_norm_(weights.values(), limit)
    assert passes(compare(reference, {name: x.grad for name, x in weights.items()}), Hypothesis(limit))


@given(SEEDS, st.sampled_from([0, 1]), st.sampled_from([-1, 1]))
@settings(max_examples=40)
def test_the_stated_factor_on_one_tensor_is_caught(seed, index, sign):
    reference = Gaussian(seed)
    real, name = reference.noisy(f"real {seed}"), list(reference.true)[index]
    stated = compare(reference, real).fit(Hypothesis(None)).tensor_sensitivities
    assert stated[0] < stated[1]
    assert not passes(compare(reference, real | {name: real[name] * (1 + sign * stated[index])}))


def test_an_exact_gradient_has_no_budget():
    reference = Gaussian(0)
    assert passes(compare(reference, reference.true, exact=True))
    assert not passes(compare(reference, {name: x * (1 + 2**-12) for name, x in reference.true.items()}, exact=True))


@pytest.mark.parametrize("error", [math.inf, math.nan])
def test_a_budget_that_is_not_finite_is_no_pass(error):
    reference = Gaussian(0, errors=(0.01, error))
    with pytest.raises(NoReference, match="no finite budget"):
        compare(reference, reference.true)


def test_an_applied_gradient_that_is_not_a_number_fails():
    reference = Gaussian(0)
    assert not passes(compare(reference, reference.true | {"blunt": reference.true["blunt"] * math.nan}))
