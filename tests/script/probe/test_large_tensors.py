"""What the probe keeps of large tensors: sketches, samples, checksums and borrowed memory."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from halfcheck import Shard
from halfcheck.errors import NoReference
from halfcheck.judge.gradient import sketches
from halfcheck.replay import sketch
from halfcheck.script.probe import recorder as recording
from halfcheck.script.probe.provenance_writer import MOST_ITEMS
from halfcheck.script.probe.samples import SAMPLE_SIZE, Sample
from halfcheck.script.probe.sketches import GradientSketch
from halfcheck.tape.tape import Constant, flat
from halfcheck.tensors import store
from halfcheck.tensors.values import digest, norm
from tests.support.recorders import script_recorder

SHAPE = torch.Size([1100, 1000])


def drawn(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=15)
@given(st.lists(st.integers(1, SHAPE.numel() - 1), max_size=3, unique=True))
def test_the_sketches_of_shards_add_up_to_that_of_the_weight_and_give_its_norm(cuts):
    whole, bounds = drawn(0).view(-1), [0, *sorted(cuts), SHAPE.numel()]
    ranks = []
    for start, end in pairwise(bounds):
        (part,) = GradientSketch.of(whole[start:end], [Shard("w", SHAPE, start, 0, end - start)]).parts
        ranks.append({("w", start, end - start): part})
    joined = sketches.join(ranks)["w"]
    torch.testing.assert_close(joined, sketch.sketch(whole) * sketches.calibration(ranks)["w"], atol=1e-4, rtol=1e-4)
    assert norm(joined) == pytest.approx(whole.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_norm_neither_overflows_nor_underflows(size):
    assert norm(drawn(0) * size) == pytest.approx(drawn(0).double().norm().item() * size, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "change",
    [
        torch.neg,
        lambda x: 2 * x,
        lambda x: x.roll(1, 0),
        lambda x: x.flip(1),
        lambda x: x.index_fill(0, x.new_ones(1).long(), 0),
    ],
)
def test_a_checksum_notices_changes_that_keep_sums(change, dtype):
    assert digest(change(drawn(0).to(dtype))) != digest(drawn(0).to(dtype))


def test_a_sample_reaches_each_weight_of_a_flat_buffer_and_other_elements_on_each_step():
    sizes = [(0, 3), (3, 10**6), (10**6 + 3, 5)]
    buffer = torch.arange(10**6 + 8)
    shards = [Shard(at, torch.Size([length]), 0, at, length) for at, length in sizes]
    first, second = (Sample(buffer, shards, seed).of(buffer).tolist() for seed in (1, 2))
    assert len(set(first)) == SAMPLE_SIZE + 8 and {0, 2, 10**6 + 2, 10**6 + 7} <= set(first)
    assert len(set(first) & set(second)) < SAMPLE_SIZE / 10


@pytest.fixture
def recorder():
    return script_recorder()


def read(recorder, autocast=False):
    """Return a large weight, the loss of a pass that read it, and what the recorder has kept of it."""
    weight = nn.Parameter(drawn(0, (400, 400)))
    with recorder, torch.autocast("cpu", enabled=autocast):
        loss = nn.functional.linear(torch.ones(1, 400), weight).sum()
    (leaf,) = recorder.provenance.leaves.values()
    return weight, loss, leaf.contents


def test_a_weight_is_not_copied_until_it_is_written_to(recorder):
    weight, _, contents = read(recorder)
    assert (contents.load().data_ptr(), recorder.leaves.copied_bytes) == (weight.data_ptr(), 0)
    with recorder, torch.no_grad():
        weight.zero_()
    assert torch.equal(contents.load(), drawn(0, (400, 400)))


@pytest.mark.parametrize(("autocast", "size"), [(False, 4), (True, 2)])
def test_an_update_costs_only_the_bits_that_were_read_and_only_until_the_step_is_judged(recorder, autocast, size):
    weight, loss, contents = read(recorder, autocast)
    recorder.provenance.spent.update(recorder.tape_of(recorder.value_of(loss)).operators)
    recorder.leaves.before_update({weight})
    assert recorder.leaves.copied_bytes == size * weight.numel()
    del loss
    recorder.end_step(pending=[])
    assert recorder.leaves.copied_bytes == 0
    with pytest.raises(NoReference, match="before an earlier step"):
        contents.load()


def test_a_write_that_nobody_saw_is_never_replayed(recorder):
    weight, _, contents = read(recorder)
    weight.detach().numpy()[7, 7] += 1
    recorder.leaves.before_replay()
    with pytest.raises(NoReference, match="out of torch's sight"):
        contents.load()


def constants_of(recorder, function):
    x = torch.ones(2, 400, requires_grad=True)
    with recorder:
        loss = function(x).sum()
    operators = recorder.tape_of(recorder.value_of(loss)).operators
    return [each for operator in operators for each in flat(operator.args) if isinstance(each, Constant)]


def test_a_tape_holds_no_copy_of_a_frozen_weight_that_autocast_casts(recorder):
    frozen = nn.Parameter(drawn(0, (500, 400)), requires_grad=False)
    with torch.autocast("cpu"):
        (constant,) = constants_of(recorder, lambda x: nn.functional.linear(x, frozen))
    assert constant.value.data_ptr() == frozen.data_ptr()
    with recorder:
        frozen.zero_()
    assert torch.equal(constant.load(), drawn(0, (500, 400)).bfloat16().t())


@pytest.mark.parametrize("kind", [nn.Parameter, lambda buffer, requires_grad: buffer])
def test_a_tape_holds_no_copy_of_a_quantized_weight(recorder, kind):
    packed = kind(torch.ones(1000, 1, 400, dtype=torch.uint8), requires_grad=False)
    (constant,) = constants_of(recorder, lambda x: x * packed)
    assert constant.value.data_ptr() == packed.data_ptr()


def test_a_tape_holds_a_mask_unexpanded(recorder):
    mask = drawn(0, (3, 1, 2, 400)).expand(3, 64, 2, 400)
    (constant,) = constants_of(recorder, lambda x: x + mask)
    assert store.load(constant.value).numel() == mask[:, 0].numel() and torch.equal(constant.load(), mask)


def test_a_tape_holds_the_mask_of_a_dropout_and_not_its_result(recorder):
    with recorder:
        torch.native_dropout(torch.ones(9, requires_grad=True), 0.5, True)
    assert [kept.dtype for kept in recorder.operators[-1].kept.values()] == [torch.bool]


def test_an_evaluation_with_autograd_on_does_not_make_the_tape_grow(monkeypatch):
    monkeypatch.setattr(recording, "LEAST_TO_PRUNE", 16)
    recorder, model = script_recorder(), nn.Linear(3, 3)
    with recorder:
        losses = [model(torch.randn(3)).sum().item() for _ in range(10 * MOST_ITEMS)]
    assert len(recorder.operators) < 2 * len(losses)  # each has five
