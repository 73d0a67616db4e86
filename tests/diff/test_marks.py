"""The parts of a fingerprint, each by itself: sketches, names and rows."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from halfcheck.diff import matching, rows
from halfcheck.replay import short_sketch, sketch
from halfcheck.script.fingerprint.rows import join
from halfcheck.script.probe import inputs

SEEDED = settings(max_examples=40, derandomize=True, deadline=None)


def short(tensor, start=0, size=None):
    return short_sketch.shorten(sketch.of_shard(tensor, start, size or len(tensor)))


@SEEDED
@given(st.integers(1, 40_000), st.floats(0, 1))
def test_short_sketches_add_over_shards_and_keep_within_their_stretch(size, cut):
    tensor, at = torch.randn(size, generator=torch.Generator().manual_seed(size)), int(cut * size)
    whole = short(tensor)
    assert torch.allclose(short(tensor[:at], 0, size) + short(tensor[at:], at, size), whole, atol=1e-3)
    assert whole.norm() <= short_sketch.stretch(size) * tensor.norm() * (1 + 1e-6)
    assert len(whole) <= max(1, size / 4)


def test_weights_match_through_prefixes_and_by_their_order_where_names_cannot_tell():
    ones = {"net.0.weight": [4, 4], "net.1.weight": [4, 4], "net.embed.weight": [9, 4], "a.bias": [4], "b.bias": [4]}
    twos = {"lit.model.1.weight": [4, 4], "lit.model.0.weight": [4, 4], "lit.head.weight": [9, 4]}
    twos |= {"c.bias": [4], "d.bias": [4], "extra.weight": [2]}
    assert matching.match(ones, twos) == {
        "lit.model.0.weight": "net.0.weight",
        "lit.model.1.weight": "net.1.weight",
        "lit.head.weight": "net.embed.weight",
        "c.bias": "a.bias",
        "d.bias": "b.bias",
    }


class Step:
    """The part of a stored step that `rows` reads."""

    targets, computed_in = (0, 0), "bf16"

    def __init__(self, layer, *batches):
        watcher = inputs.InputWatcher(lambda _: False)
        for batch in batches:
            if layer == "embedding":
                watcher.note(torch.ops.aten.embedding.default, (torch.zeros(1000, 2), batch), None, True)
            else:
                watcher.note(torch.ops.aten.convolution.default, (batch, torch.zeros(3, 2, 1)), None, True)
        self.rows = join(watcher._inputs.rows)


def test_tokens_match_however_they_are_dealt_out_padded_or_laid_out():
    texts = [
        torch.randint(1, 999, (length,), generator=torch.Generator().manual_seed(length)) for length in (9, 12, 20)
    ]
    unpadded = Step("embedding", *(text[None] for text in texts))
    right = torch.stack([F.pad(text, (0, 24 - len(text))) for text in texts])
    left = torch.stack([F.pad(text, (20 - len(text), 0), value=999) for text in reversed(texts)])
    assert all(rows.are_same(unpadded, Step("embedding", each)) for each in (right, left, right.T))
    right[1, 3] += 1
    assert not rows.are_same(unpadded, Step("embedding", right))


def test_numbers_match_through_rounding_and_zeros_at_their_ends():
    sounds = torch.randn(6, 2, 20, generator=torch.Generator().manual_seed(0))
    whole = Step("convolution", sounds)
    assert rows.are_same(whole, Step("convolution", F.pad(sounds[3:], (0, 7)).bfloat16(), sounds[:3].flip(0)))
    other = Step("convolution", torch.cat([sounds[:4], -sounds[4:]]))
    assert not rows.are_same(whole, other) and rows.in_common(whole, other) == 4
