"""The stand-ins for fused attention, against a plain computation from the kernels' documentation."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from halfcheck.errors import NoReference
from halfcheck.replay import noise, operators
from halfcheck.replay.noise import Noise
from halfcheck.replay.stand_ins import flash_attn
from halfcheck.replay.stand_ins.attention import AttentionCall
from halfcheck.tape import randomness
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.tape import Operator
from tests.replay.test_replay import taped
from tests.support.paths import LIBRARIES

aten = torch.ops.aten
QUERIES, KEYS = torch.tensor([0, 2, 5]), torch.tensor([0, 11, 20])


@pytest.fixture
def library(monkeypatch):
    """Import the imitation of flash-attn for one test, so that no framework takes it for the real one later."""
    monkeypatch.syspath_prepend(LIBRARIES)
    torch.manual_seed(0)
    yield importlib.import_module(flash_attn.MODULE)
    del sys.modules[flash_attn.MODULE], sys.modules["flash_attn"]


def replayed(function, *args, **kwargs):
    return operators.run(Operator(function, (), {}, [], [], True), list(args), kwargs, True)


def tensors(queries=(2, 5), keys=(2, 11)):
    """Return a query, a key and a value, whose values half holds. There are more keys than features."""
    shapes = [(*queries, 4, 4), (*keys, 2, 4), (*keys, 2, 4)]
    return [torch.randn(shape).half().float().requires_grad_() for shape in shapes]


def assert_same_as_kernel(kind, inputs, *settings):
    function = CustomFunction(kind, randomness.snapshot())
    real = kind.apply(*(x.half() for x in inputs), *settings).float()
    ours = replayed(function, *inputs, *settings)
    gradient = torch.randn_like(real).half().float()
    found, expected = ([x, *torch.autograd.grad(x, inputs, gradient)] for x in (ours, real))
    torch.testing.assert_close(found, expected, rtol=noise.unit(torch.float16), atol=1e-5)  # the kernel rounds once


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("queries", [5, 11, 14])
@pytest.mark.parametrize(
    ("causal", "window", "softcap", "slopes"),
    [
        (False, (-1, -1), 0.0, None),
        (True, (-1, -1), 0.0, None),
        (True, (3, -1), 1.5, None),
        (False, (0, 2), 0.0, torch.tensor([0.5, 1, 2, 8])),
    ],
)
def test_flash_attns_stand_in_has_its_masks_and_its_dropout(library, dropout, queries, causal, window, softcap, slopes):
    assert_same_as_kernel(library.FlashAttnFunc, tensors((2, queries)), dropout, 0.3, causal, window, softcap, slopes)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_sequences_of_several_lengths_stay_apart(library, dropout):
    inputs = tensors([5], [20])
    assert_same_as_kernel(library.FlashAttnVarlenFunc, inputs, QUERIES, KEYS, dropout, None, True, (6, -1))


def test_packed_tensors_are_taken_apart(library, monkeypatch):
    class Packed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, kv, dropout_p, softmax_scale, causal):
            return library.flash_attn_func(q, *kv.unbind(2), dropout_p, softmax_scale, causal)

    monkeypatch.setattr(library, "FlashAttnKVPackedFunc", Packed, raising=False)
    query, key, value = tensors()
    packed = torch.stack([key, value], 2)
    with randomness.restored():
        real = Packed.apply(query.half(), packed.half(), 0.3, None, True).float()
    ours = flash_attn.attention("FlashAttnKVPackedFunc", query, packed, 0.3, None, True)
    torch.testing.assert_close(ours, real, rtol=noise.unit(torch.float16), atol=1e-5)


def test_each_of_torchs_kernels_is_read_in_its_own_layout_and_alignment(library):
    inputs = tensors()
    heads_first = [x.transpose(1, 2) for x in inputs]
    top_left = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)

    def bottom_right(window=(-1, -1), rows=None):
        rows = rows or zip(*inputs, strict=True)
        return torch.stack([library.attend(*row, 0.0, None, True, window, 0.0, None) for row in rows])

    def check(name, expected, *args, **kwargs):
        torch.testing.assert_close(replayed(getattr(aten, name).default, *args, **kwargs), expected)

    check("_scaled_dot_product_flash_attention", bottom_right().transpose(1, 2), *heads_first, 0.0, True)
    for name in ("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"):
        check(name, top_left.transpose(1, 2), *heads_first, None, True, 0.0, True)
    check("_cudnn_attention_forward", top_left.transpose(1, 2), *heads_first, None, None, None, 5, 11, True, 0.0, True)
    whole = (None, None, 5, 11, 0.0)
    check("_flash_attention_forward", bottom_right((3, -1)), *inputs, *whole, True, False, window_size_left=3)
    check("_efficient_attention_forward", top_left, *inputs, None, *whole, 1)
    check("_efficient_attention_forward", bottom_right((3, -1)), *inputs, None, *whole, 2, window_size=4)
    joined, starts = (
        [x.flatten(0, 1) for x in inputs],
        (torch.tensor([0, 5, 10]), torch.tensor([0, 11, 22]), 5, 11, 0.0),
    )
    check("_flash_attention_forward", bottom_right().flatten(0, 1), *joined, *starts, True, False)
    check(
        "_efficient_attention_forward", bottom_right().flatten(0, 1)[None], *(x[None] for x in joined), None, *starts, 2
    )
    with pytest.raises(NoReference, match="is given seqused_k"):
        check("_flash_attention_forward", None, *joined, *starts, True, False, seqused_k=KEYS)


def test_a_bias_gets_its_gradient_with_and_without_dropout():
    query, key, value = torch.randn(3, 2, 2, 5, 4)
    bias = torch.randn(2, 2, 5, 5, requires_grad=True)
    for dropout in (0.0, 0.3):

        def kernel(*inputs, bias=None, dropout=dropout):
            return F.scaled_dot_product_attention(*inputs, bias, dropout)

        with randomness.restored():
            real = kernel(query, key, value, bias=bias)
        ours = AttentionCall(heads_first=True, bias=bias, dropout=dropout)(query, key, value, kernel)
        torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), bias)] for x in (ours, real)))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_last_sample_covers_underflow_inside_a_gpus_attention(kernel):
    torch.manual_seed(0)
    model = nn.ParameterDict({"query": torch.randn(1, 1, 128, 8) / 256})
    key, value, direction = torch.randn(3, 1, 1, 128, 8).half()

    def loss():  # of all gradients, only that of the scores is small enough to underflow
        result = F.scaled_dot_product_attention(model.query.half(), key * 256, value / 64)
        return (result.float() * direction).sum() / 2**12

    step, real = taped(model, loss, torch.float16)
    (fused,) = (each for each in step.tapes[0][0].operators if "attention" in str(each.function))
    fused.function = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    true = step.run().gradients["query"]
    last = step.run(Noise("last", real_kernels=True)).gradients["query"]
    ordinary = step.run(Noise("ordinary")).gradients["query"]
    assert noise.MARGIN * (ordinary - true).norm() < (real["query"] - true).norm() < noise.MARGIN * (last - true).norm()
