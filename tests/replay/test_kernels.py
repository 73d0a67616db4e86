"""The registry of operators, kernels without an fp32 form, cuDNN's recurrent kernel, and TF32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import halfcheck
from halfcheck.errors import NoReference
from halfcheck.replay import kernels, noise, operators
from halfcheck.replay.noise import Noise
from halfcheck.tensors import tf32
from tests.replay.test_attention import replayed
from tests.replay.test_replay import taped

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.setattr(kernels, "_half_only", {})
    torch.manual_seed(0)


def distance(one, other):
    return torch.cat([(one[name] - other[name]).flatten() for name in one]).norm().item()


def share_of_budget(step, real, samples=4):
    true = step.run().gradients
    errors = [Noise(str(index), real_kernels=index == 0) for index in range(samples)]
    return distance(real, true) / (noise.MARGIN * max(distance(step.run(each).gradients, true) for each in errors))


def half_square(form, slope):
    """Return a kernel that squares bf16 and refuses any other dtype, and the call of it. The right slope is 2."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.bfloat16:
            raise TypeError("only bf16")
        return x * x

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, gradient):
        return gradient * slope * ctx.saved_tensors[0]

    if form == "function":
        methods = {each.__name__: staticmethod(each) for each in (forward, setup_context, backward)}
        function = type("Square", (torch.autograd.Function,), methods)
        return function, function.apply
    name = f"{form}_{slope}"
    operator = torch.library.custom_op(f"test_kernels::{name}", forward, mutates_args=())
    operator.register_autograd(backward, setup_context=setup_context)
    packet = getattr(torch.ops.test_kernels, name)
    return {"packet": packet, "overload": packet.default, "name": f"test_kernels::{name}"}.get(form, operator), operator


def taped_with(call):
    model, x = nn.Linear(8, 8).bfloat16(), torch.randn(16, 8).bfloat16()
    return taped(model, lambda: call(model(x)).float().mean())


@pytest.mark.parametrize("form", ["function", "custom_op", "packet", "overload", "name"])
@pytest.mark.parametrize(("slope", "is_right"), [(2, True), (1, False)])
def test_a_kernels_backward_pass_is_held_against_its_stand_in(form, slope, is_right):
    kernel, call = half_square(form, slope)
    halfcheck.register_stand_in(kernel, torch.square)
    assert (share_of_budget(*taped_with(call)) < 1) == is_right


@pytest.mark.parametrize(("kernel", "stand_in"), [(torch.square, abs), (nn.Linear, abs), ("mm", abs), (aten.mm, 3)])
def test_only_a_kernel_and_a_function_can_be_registered(kernel, stand_in):
    with pytest.raises(halfcheck.BadInput):
        halfcheck.register_stand_in(kernel, stand_in)


@pytest.mark.parametrize("form", ["function", "unregistered"])
def test_a_kernel_that_refuses_fp32_runs_as_it_was_taped_and_is_named(form):
    step, real = taped_with(half_square(form, 2)[1])
    assert share_of_budget(step, real) < 1
    assert distance(real, step.run().gradients) < 2 * noise.unit(torch.bfloat16) * distance(
        real, dict.fromkeys(real, 0)
    )
    name = "Square" if form == "function" else "test_kernels.unregistered_2.default"
    assert f"the rounding inside {name}: it has no fp32 form" in " ".join(kernels.not_judged())


def test_a_small_gradient_does_not_underflow_in_the_true_pass_of_an_fp16_kernel():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ torch.eye(2, dtype=torch.float16) * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    model = nn.ParameterDict({"x": torch.ones(1, 2)})
    step, _ = taped(model, lambda: Double.apply(model.x.half()).float().sum() * 2**-40, torch.float16)
    assert step.run().gradients["x"].tolist() == [[2**-39] * 2]


def test_packed_weights_reach_their_kernel_bit_for_bit():
    packed = torch.arange(-1, -9, -1, dtype=torch.int16).view(torch.bfloat16)  # as numbers, these are NaN

    class MatMul4Bit(torch.autograd.Function):
        __module__, __qualname__ = "bitsandbytes.autograd._functions", "MatMul4Bit"

        @staticmethod
        def forward(ctx, x, weight):
            ctx.factors = weight.view(torch.int16)[:8].to(x.dtype)
            return x * ctx.factors

        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.factors, None))

    model = nn.ParameterDict({"x": torch.ones(8)})
    step, real = taped(model, lambda: MatMul4Bit.apply(model.x.bfloat16(), packed).float().sum())
    assert step.run().gradients["x"].tolist() == real["x"].tolist() == list(range(-1, -9, -1))


@pytest.mark.parametrize("operator", [aten._softmax, aten._log_softmax])
def test_a_softmax_from_half_to_float_is_replayed_in_float(operator):
    x = torch.randn(3, 4)
    assert torch.equal(replayed(operator.default, x, 1, True), operator(x, 1, False))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("mode", "layer"),
    [
        (0, nn.RNN(3, 4, 2, nonlinearity="relu", batch_first=True)),
        (1, nn.RNN(3, 4, 1, bias=False)),
        (2, nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)),
        (2, nn.LSTM(3, 4, 2, bias=False, proj_size=2)),
        (3, nn.GRU(3, 4, 2, bidirectional=True, batch_first=True)),
    ],
)
def test_the_stand_in_for_cudnns_rnn_is_the_layer(mode, layer, is_packed):
    x = pack_sequence([torch.randn(3, 3), torch.randn(2, 3)]) if is_packed else torch.randn(2, 2, 3)
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden, cell = torch.randn(count, 2, layer.proj_size or 4), torch.randn(count, 2, 4)
    weights, sizes = list(layer.parameters()), x.batch_sizes.tolist() if is_packed else []
    head = (x.data, weights, len(weights) // count, None, hidden, cell, mode, 4, layer.proj_size, layer.num_layers)
    tail = (True, layer.bidirectional, sizes, None)
    expected = layer(x, (hidden, cell) if mode == 2 else hidden)[0].data
    torch.testing.assert_close(replayed(aten._cudnn_rnn.default, *head, layer.batch_first, 0.0, *tail)[0], expected)
    if layer.num_layers > 1:
        with pytest.raises(NoReference, match="keeps its dropout masks to itself"):
            replayed(aten._cudnn_rnn.default, *head, layer.batch_first, 0.5, *tail)


class OnTensorCores(TorchDispatchMode):
    """Drops the last 13 bits of each operand of a product or a convolution, after adding `offset` to them."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mm, aten.addmm, aten.convolution, aten.convolution_backward):
            args = [self.cut(x) if torch.is_tensor(x) and x.dim() > 1 else x for x in args]
        return func(*args, **(kwargs or {}))

    def cut(self, x):
        return (x.view(torch.int32) + self.offset & -(2**13)).view(torch.float32)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@pytest.mark.parametrize("offset", [0, 2**12], ids=["truncated", "to nearest"])
@pytest.mark.parametrize("kind", ["linear", "convolution", "custom function"])
def test_tf32_has_a_budget_of_its_own_size_where_it_is_allowed(kind, offset):
    is_convolution = kind == "convolution"
    model = nn.ModuleList(nn.Conv1d(8, 8, 3) if is_convolution else nn.Linear(8, 8) for _ in range(3))
    data = torch.randn(4, 8, 16) if is_convolution else torch.randn(32, 8)

    def loss():
        x = data
        for layer in model:
            x = F.gelu(Product.apply(x, layer.weight) + layer.bias if kind == "custom function" else layer(x))
        return x.square().mean()

    step, _ = taped(model, loss, torch.float32)
    with OnTensorCores(offset):
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
    real = dict(zip(dict(model.named_parameters()), gradients, strict=True))
    own = {tf32.CONVOLUTIONS if is_convolution else tf32.PRODUCTS}
    step.tapes[0][0].tf32 = tf32.KINDS - own
    assert share_of_budget(step, real) > 1
    step.tapes[0][0].tf32 = frozenset(own)
    assert 0.01 < share_of_budget(step, real) < 1


def test_tf32_adds_nothing_to_the_budget_of_half_products():
    step, _ = taped_with(torch.tanh)
    without = step.run(Noise("same")).gradients
    step.tapes[0][0].tf32 = tf32.KINDS
    assert distance(step.run(Noise("same")).gradients, without) == 0


def test_a_pattern_in_the_registry_covers_an_in_place_form_and_no_other_library():
    torch.library.custom_op("test_kernels::relu", lambda x: x + 0, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert operators.traits_of(aten.relu_.default) == operators.traits_of(aten.relu.default)
    assert operators.traits_of(torch.ops.test_kernels.relu.default) == operators.Traits()
