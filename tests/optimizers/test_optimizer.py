"""The judge's reading of an optimizer step, against torch's real optimizers."""

from dataclasses import replace

import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from halfcheck import Optim
from halfcheck.optimizers import rule_for
from halfcheck.spec.state_kinds import MASTER, MOMENTS

COMMON = {
    "lr": st.sampled_from([1e-5, 3e-3, 0.7]),
    "weight_decay": st.sampled_from([0.0, 0.1]),
    "maximize": st.booleans(),
    "kernel": st.sampled_from(["default", "foreach", "fused"]),
}
SETTINGS = st.one_of(
    st.builds(
        Optim,
        kind=st.just("sgd"),
        momentum=st.sampled_from([0.0, 0.9]),
        dampening=st.sampled_from([0.0, 0.3]),
        **COMMON,
    ),
    st.builds(Optim, kind=st.just("sgd"), momentum=st.just(0.9), nesterov=st.just(True), **COMMON),
    st.builds(
        Optim,
        kind=st.sampled_from(["adam", "adamw"]),
        betas=st.sampled_from([(0.9, 0.999), (0.0, 0.5), (0.99, 0.9999)]),
        amsgrad=st.booleans(),
        **COMMON,
    ),
)


@given(SETTINGS, st.integers(-24, 8), st.integers(0, 1000))
def test_recovers_the_gradient_and_accepts_the_update(settings, power, seed):
    torch.manual_seed(seed)
    weight = torch.randn(300)
    real = settings.build({"weight": weight})

    def slots():
        state = real.state.get(weight, {})
        return {MASTER: weight.clone()} | {key: state[key].clone() for key in MOMENTS if state.get(key) is not None}

    for count in range(1, 6):
        gradient = torch.randn(300) * 2.0**power
        before, weight.grad = slots(), gradient.clone()
        real.step()
        recovered = rule_for(settings).recover(settings.lr, count, before, slots())
        assert recovered.wrong == {}
        assert (recovered.gradient - gradient).double().norm() <= recovered.slack


@given(SETTINGS, st.integers(0, 1000))
def test_a_rules_own_step_is_one_that_it_accepts(settings, seed):
    torch.manual_seed(seed)
    rule, weight, state = rule_for(replace(settings, maximize=False)), torch.randn(50), {}
    for count in range(1, 4):
        before, gradient = {MASTER: weight.clone()} | state, torch.randn(50)
        rule.step(weight, gradient, state, count)
        recovered = rule.recover(settings.lr, count, before, {MASTER: weight} | state)
        assert recovered.wrong == {}
        assert (recovered.gradient - gradient).double().norm() <= recovered.slack


@given(SETTINGS.filter(lambda settings: settings.kind != "sgd" or settings.momentum), st.integers(0, 1000))
def test_a_master_that_is_off_in_one_element_is_noticed(settings, seed):
    torch.manual_seed(seed)
    rule, weight, state = rule_for(replace(settings, maximize=False)), torch.randn(50), {}
    before = {MASTER: weight.clone()}
    rule.step(weight, torch.randn(50), state, 1)
    weight[seed % 50] += 0.01 * (1 + weight[seed % 50].abs())
    assert list(rule.recover(settings.lr, 1, before, {MASTER: weight} | state).wrong) == [MASTER]


def half_steps(settings, dtype, seed, power=0):
    """Yield the count, the gradient, and the slots before and after, for steps of torch's optimizer on half weights."""
    torch.manual_seed(seed)
    weight = (torch.randn(2000) * torch.rand(2000) ** 4).to(dtype)
    real = settings.build({"weight": weight})

    def slots():
        state = real.state.get(weight, {})
        return {MASTER: weight.clone()} | {key: state[key].clone() for key in MOMENTS if state.get(key) is not None}

    for count in range(1, 6):
        gradient = (torch.randn(2000) * 2.0**power).to(dtype)
        before, weight.grad = slots(), gradient.clone()
        real.step()
        yield count, gradient.double(), before, slots()


@given(SETTINGS, st.sampled_from([torch.bfloat16, torch.float16]), st.integers(-8, 2), st.integers(0, 1000))
def test_accepts_torchs_own_update_of_half_weights(settings, dtype, power, seed):
    assume((settings.kind, settings.kernel) != ("sgd", "fused"))  # see torch-fused-sgd-half in docs/findings.md
    settings = replace(settings, eps=1e-4 if dtype == torch.float16 else 1e-8)
    for count, gradient, before, after in half_steps(settings, dtype, seed, power):
        recovered = rule_for(settings).recover(settings.lr, count, before, after)
        assert recovered.wrong == {}
        assert (recovered.gradient - gradient).norm() <= recovered.slack
        assert recovered.slacks is None or ((recovered.gradient - gradient).abs() <= recovered.slacks).all()


@given(SETTINGS.filter(lambda settings: settings.kind != "sgd" or settings.momentum), st.sampled_from([-1, 0, 2]))
def test_a_half_update_of_the_wrong_size_or_sign_is_noticed(settings, factor):
    count, _, before, after = next(half_steps(replace(settings, kernel="default"), torch.bfloat16, 0))
    after[MASTER] = (before[MASTER] + factor * (after[MASTER].float() - before[MASTER])).bfloat16()
    recovered = rule_for(settings).recover(settings.lr, count, before, after)
    assert list(recovered.wrong) == [MASTER] and recovered.visible
