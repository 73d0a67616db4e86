"""The recorder and the replay, against autograd and against real half-precision passes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from halfcheck.replay import noise
from halfcheck.replay.noise import Noise
from halfcheck.replay.step import TapedStep
from halfcheck.spec.precision import HALF
from halfcheck.tape import randomness
from halfcheck.tape.model_recorder import ModelRecorder
from halfcheck.tensors.store import TensorStore
from real_models import Reverse, Swish


def written(x):
    whole = torch.ones_like(x)
    whole[:, 1:5] = x[:, :4]
    return whole.mul_(x)


LAYERS = {
    "tanh": torch.tanh,
    "relu": lambda x: F.relu(x + 1, inplace=True),
    "leaky": F.leaky_relu,
    "pool": lambda x: x + F.max_pool1d(x, 2).repeat(1, 2),
    "norm": lambda x: F.layer_norm(x, (8,)),
    "softmax": lambda x: x.float().softmax(-1).to(x.dtype) + x,
    "dropout": lambda x: F.dropout(x, 0.25),
    "native_dropout": lambda x: torch.native_dropout(x, 0.25, True)[0],
    "top": lambda x: x + x.topk(4).values.repeat(1, 2),
    "sorted": lambda x: x.sort(0).values,
    "stopped": lambda x: x * x.detach().sigmoid(),
    "written": written,
    "gathered": lambda x: x[torch.arange(len(x)) // 2] + x,
    "reversed": Reverse.apply,
    "swish": Swish.apply,
}
PROGRAMS = st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=4)


class Program(nn.Module):
    def __init__(self, names, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.names, self.x = names, torch.randn(16, 8)
        self.linears = nn.ModuleList(nn.Linear(8, 8) for _ in names)

    def forward(self):
        x = self.x.to(self.linears[0].weight.dtype)
        with randomness.seeded(1):
            for name, linear in zip(self.names, self.linears, strict=True):
                x = LAYERS[name](linear(x))
        return (x.float() - self.x).square().mean()


def taped(model, run=None, precision=torch.bfloat16):
    """Return the reference of one pass, and the gradients that the pass really gave."""
    recorder = ModelRecorder(model)
    with recorder.recording():
        loss = (run or model)()
    tape, weights = recorder.finish(loss), {name: x.detach() for name, x in model.named_parameters()}
    loss.backward()
    real = {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}
    return TapedStep([[tape]], TensorStore(weights), weights.keys(), precision), real


@given(PROGRAMS, st.integers(0, 1000))
def test_the_replay_of_an_fp32_pass_gives_autograds_gradient(names, seed):
    step, real = taped(Program(names, seed))
    torch.testing.assert_close(step.run().gradients, real)


@given(PROGRAMS, st.integers(0, 1000))
@settings(max_examples=40)
def test_no_noise_goes_where_nothing_rounded(names, seed):
    step, _ = taped(Program(names, seed))
    true = step.run().gradients
    for name, sample in step.run(Noise("any")).gradients.items():  # only the final reduction is rounded
        assert ((sample - true[name]).abs() <= noise.unit(torch.bfloat16) * true[name].abs() * 1.001).all()


@given(PROGRAMS, st.sampled_from(HALF), st.integers(0, 1000))
@settings(max_examples=60)
def test_noise_is_as_large_as_the_error_of_a_real_half_pass(names, dtype, seed):
    step, real = taped(Program(names, seed).to(dtype), precision=dtype)
    true = step.run().gradients

    def error(gradients):
        return torch.cat([(gradients[name] - true[name]).flatten() for name in true]).norm()

    samples = [error(step.run(Noise(str(index))).gradients) for index in range(8)]
    assert min(samples) / 10 < error(real) < noise.MARGIN * max(samples)


def test_a_cast_weight_is_rounded_and_is_no_noise():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1 + 2**-10)
    step, _ = taped(model, lambda: model.weight.bfloat16().float().square().sum())
    assert step.run().gradients["weight"].item() == 2


def test_the_replay_keeps_a_choice_that_fp32_would_not_make():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 1 + 2**-10]])
    step, real = taped(model, lambda: (model.weight * 1).bfloat16().max(1).values.sum().float())
    assert step.run().gradients["weight"].tolist() == real["weight"].tolist() == [[1, 0]]
    assert step.tapes[0][0].chooses


def test_what_depends_on_no_weight_is_a_constant():
    model = nn.Linear(4, 1, bias=False)
    step, _ = taped(model, lambda: model(torch.arange(4.0).mul(1000).cos()).sum())
    assert not any("cos" in str(operator.function) for operator in step.tapes[0][0].operators)


def test_recording_leaves_torch_as_it_was():
    before = torch.Tensor.register_hook, dict(vars(torch.autograd.function._SingleLevelFunction))
    with pytest.raises(ZeroDivisionError), ModelRecorder(nn.Linear(1, 1)).recording():
        _ = 1 / 0
    assert (torch.Tensor.register_hook, dict(vars(torch.autograd.function._SingleLevelFunction))) == before


def test_seeding_a_pass_leaves_the_global_generators_alone():
    before = randomness.snapshot()
    with randomness.seeded(5):
        first = torch.rand(3)
    with randomness.seeded(5):
        assert torch.equal(first, torch.rand(3))
    assert str(randomness.snapshot()) == str(before) and torch.equal(torch.get_rng_state(), before[randomness.TORCH][0])
