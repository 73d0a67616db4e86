"""A replay in segments, and with its logits in chunks, gives what a replay in one piece gives, in less memory."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from halfcheck.replay import logits, segments
from halfcheck.replay.noise import Noise
from halfcheck.replay.step import TapedStep
from halfcheck.tape.model_recorder import ModelRecorder
from halfcheck.tensors import tf32
from halfcheck.tensors.store import TensorStore
from tests.support.peak import PeakMemory

WIDTH, VOCABULARY, ROWS = 16, 200, 96


class DoublesUnseen(torch.autograd.Function):
    """It changes its input without saying so, as a Triton kernel can."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x + 0

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def writes_through_a_view(x):
    half = x[:, :8]
    x = x.add_(x.tanh().sin().cos())
    half.mul_(0.5)
    return x + 0


BETWEEN_LAYERS = {
    "smooth": torch.tanh,
    "in place": lambda x: F.dropout(x.add_(1).relu_(), 0.1),
    "normalised": lambda x: F.layer_norm(x, (WIDTH,)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[0, 0],
    "unseen write": lambda x: DoublesUnseen.apply(x).sin(),
    "two views": writes_through_a_view,
}


class Model(nn.Module):
    def __init__(self, between=torch.tanh, layers=12, bias=False):
        super().__init__()
        self.between = between
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=bias)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + self.between(layer(x))
        return self.head(x.view(4, -1, WIDTH) / 8)


def cross_entropy(scores, labels, **settings):
    return F.cross_entropy(scores.float().view(-1, VOCABULARY), labels, **settings)


def taped(loss_of=cross_entropy, autocast=True, **settings):
    torch.manual_seed(0)
    model, tokens = Model(**settings), torch.randint(VOCABULARY, (ROWS,))
    labels = tokens.roll(1)
    labels[:30] = -100  # so that some chunks have no target
    recorder = ModelRecorder(model)
    with torch.autocast("cpu", enabled=autocast), recorder.recording():
        loss = loss_of(model(tokens), labels)
    weights = TensorStore({name: weight.detach() for name, weight in model.named_parameters()})
    return TapedStep([[recorder.finish(loss)]], weights, set(weights), torch.bfloat16 if autocast else torch.float32)


@pytest.mark.parametrize("noise", [None, Noise("one"), Noise("two", real_kernels=True)])
@pytest.mark.parametrize("kind", [*BETWEEN_LAYERS, "tf32"])
def test_segments_change_no_bit_of_a_replay(kind, noise, monkeypatch):
    step = taped(between=BETWEEN_LAYERS.get(kind, torch.tanh), autocast=kind != "tf32")
    if kind == "tf32":
        step.tapes[0][0].tf32 = tf32.KINDS
    whole = step.run(noise)
    monkeypatch.setattr(segments, "WHOLE_BYTES", 0)
    assert len(segments.split(step.tapes[0][0])) > 3
    torch.testing.assert_close(dict(step.run(noise).gradients), dict(whole.gradients), rtol=0, atol=0)


class SumsOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total


def test_a_tape_that_talks_to_other_ranks_is_run_only_once(monkeypatch):
    monkeypatch.setattr(segments, "WHOLE_BYTES", 0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ((tape,),) = taped(between=SumsOverRanks.apply).tapes
    finally:
        dist.destroy_process_group()
    assert len(segments.split(tape)) == 1


@pytest.mark.parametrize("kind", ["smooth", "normalised"])
def test_memory_grows_with_the_root_of_the_depth(kind, monkeypatch):
    monkeypatch.setattr(segments, "WHOLE_BYTES", 0)
    peaks = []
    for layers in (8, 72):
        step = taped(lambda scores, _: scores[..., 0].sum(), between=BETWEEN_LAYERS[kind], layers=layers)
        with PeakMemory() as peak:
            step.run(Noise("one"))
        peaks.append(peak.most - sum(weight.nbytes for weight in step.weights.values()))
    assert peaks[1] < 3 * peaks[0]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_logits_in_chunks_give_the_same_loss_and_gradient(bias, reduction, monkeypatch):
    step = taped(lambda *both: cross_entropy(*both, reduction=reduction), bias=bias)
    whole = step.run()
    monkeypatch.setattr(logits, "CHUNK_BYTES", 4 * VOCABULARY * 10)
    rewritten = logits.in_chunks(step.tapes[0][0])
    assert max(value.shape[0] for value in rewritten.uses if value.shape[1:] == (VOCABULARY,)) <= WIDTH
    chunked = step.run()
    assert chunked.loss == pytest.approx(whole.loss)
    torch.testing.assert_close(dict(chunked.gradients), dict(whole.gradients))


def test_logits_in_chunks_give_the_same_noise(monkeypatch):
    def spread():
        errors = [step.run(Noise(str(seed))).gradients["embedding.weight"] - exact for seed in range(8)]
        return torch.stack(errors).norm().item()

    step = taped(layers=1)
    exact = step.run().gradients["embedding.weight"]
    whole = spread()
    monkeypatch.setattr(logits, "CHUNK_BYTES", 1)
    assert spread() == pytest.approx(whole, rel=0.2)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda scores, labels: cross_entropy(scores, labels) + scores.square().mean(),
        lambda scores, labels: cross_entropy(scores, labels, label_smoothing=0.1),
        lambda scores, labels: cross_entropy(scores, labels, weight=torch.rand(VOCABULARY)),
        lambda scores, labels: F.nll_loss(scores.view(ROWS, -1).log_softmax(0), labels),
    ],
)
def test_logits_stay_whole_where_more_than_a_plain_cross_entropy_reads_them(loss_of, monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_BYTES", 1)
    ((tape,),) = taped(loss_of).tapes
    assert logits.in_chunks(tape) is tape
