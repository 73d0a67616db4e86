"""The tracker follows a gradient from its backward passes to its step, whatever the script does in between."""

import pytest
import torch

from tests.script.probe.loop import Loop, gradient_in, weight

FIRST = [1.0, -2.0, 8.0]
SECOND = [0.5, 0.5, 0.5]
BOTH = [1.5, -1.5, 8.5]


@pytest.fixture
def w():
    return weight()


@pytest.fixture
def loop(w):
    return Loop([w])


def test_passes_add_up_until_the_step(w, loop):
    passes = [loop.backward({w: FIRST}), loop.backward({w: SECOND})]
    window = loop.step()
    assert window.passes == {passes[0]: {w}, passes[1]: {w}}
    assert gradient_in(window, w) == BOTH
    assert (window.edit, window.clips, window.left_over, window.discarded) == (None, [], {}, [])


@pytest.mark.parametrize("clear", [lambda w: setattr(w, "grad", None), lambda w: w.grad.zero_()], ids=["none", "zeros"])
def test_clearing_begins_a_new_history(w, loop, clear):
    loop.backward({w: FIRST})
    loop.step()
    clear(w)
    second = loop.backward({w: SECOND})
    window = loop.step()
    assert (list(window.passes), window.left_over, window.discarded) == ([second], {}, [])
    assert gradient_in(window, w) == SECOND


def test_a_gradient_that_is_not_cleared_is_left_over_and_kept_out_of_the_next(w, loop):
    loop.backward({w: FIRST}, line="train.py:7")
    loop.step()
    loop.backward({w: SECOND})
    window = loop.step()
    assert window.left_over == {w: "train.py:7"}
    assert gradient_in(window, w) == SECOND


def test_a_gradient_that_is_scaled_down_after_the_step_is_kept_on_purpose(w, loop):
    loop.backward({w: FIRST})
    loop.step()
    w.grad *= 0.5
    loop.backward({w: SECOND})
    window = loop.step()
    assert (window.left_over, gradient_in(window, w)) == ({}, SECOND)


def test_an_edit_between_passes_is_kept_out_of_their_sum(w, loop):
    loop.backward({w: FIRST})
    w.grad += 4
    loop.backward({w: SECOND})
    assert gradient_in(loop.step(), w) == BOTH


def test_unscaling_is_measured_and_divided_out(w, loop):
    loop.backward({w: FIRST}, scale=1024)
    loop.unscale(256)
    window = loop.step()
    assert window.unscaled and window.edit is None
    assert gradient_in(window, w) == [4 * x for x in FIRST]


@pytest.mark.parametrize("unscale_first", [True, False])
def test_a_clip_knows_whether_the_gradient_was_still_scaled(w, loop, unscale_first):
    loop.backward({w: FIRST}, scale=1024)
    if unscale_first:
        loop.unscale(1024)
    clip, found = loop.clip(1.0)
    assert (found, clip.before_any_edit, clip.scale) == (True, True, 1 if unscale_first else 1024)
    assert loop.step().clips == [clip]


def test_the_window_has_the_gradient_from_before_clipping(w, loop):
    loop.backward({w: FIRST})
    loop.clip(1.0)
    assert gradient_in(loop.step(), w) == FIRST


def test_a_clip_above_the_norm_is_recorded_and_cuts_nothing(w, loop):
    loop.backward({w: FIRST})
    clip, _ = loop.clip(100.0)
    assert (loop.step().clips, clip.before_any_edit) == ([clip], False)


def test_a_clip_after_the_step_finds_no_gradient(w, loop):
    loop.backward({w: FIRST})
    loop.step()
    _, found = loop.clip(1.0)
    assert not found


def test_only_one_factor_on_all_elements_is_a_scalar_edit(w, loop):
    for edit, is_scalar in ((lambda: w.grad.clamp_(-1, 1), False), (lambda: w.grad.div_(4), True)):
        w.grad = None
        loop.backward({w: [1.0, -2.0, 8.0]})
        edit()
        assert loop.step().edit.is_scalar == is_scalar


def test_a_pass_after_unscaling_is_not_divided(w, loop):
    loop.backward({w: FIRST}, scale=1024)
    loop.unscale(1024)
    loop.backward({w: SECOND})
    assert gradient_in(loop.step(), w) == BOTH


def test_edits_join_into_one_factor_without_the_unscaling_between_them(w, loop):
    loop.backward({w: FIRST}, scale=1024)
    w.grad /= 2
    loop.unscale(1024)
    w.grad /= 4
    assert loop.step().edit.factor == pytest.approx(1 / 8)


def test_a_zero_gradient_counts_as_cleared_with_the_others(w):
    idle = weight()
    loop = Loop([w, idle])
    loop.backward({w: FIRST, idle: [0.0, 0.0, 0.0]})
    w.grad.zero_()
    second = loop.backward({w: SECOND, idle: SECOND})
    assert list(loop.step().passes) == [second]


def test_the_results_of_autograd_grad_count_once_they_are_stored_or_added(w, loop):
    passes = []
    for values in (FIRST, SECOND):
        loop.record_script_changes()
        passes.append(loop.taped([w]))
        returned = torch.tensor(values)
        loop.tracker.after_autograd_grad(passes[-1], [(w, returned)])
        w.grad = returned if w.grad is None else w.grad + returned
    window = loop.step()
    assert (list(window.passes), window.edit, gradient_in(window, w)) == (passes, None, BOTH)


def test_a_master_that_is_kept_by_hand_follows_the_half_weight_with_its_gradient():
    master = weight()
    half = weight(dtype=torch.bfloat16)
    lookalike = weight(dtype=torch.bfloat16)
    half.grad = torch.tensor(FIRST, dtype=torch.bfloat16)
    lookalike.grad = torch.tensor(SECOND, dtype=torch.bfloat16)
    master.grad = half.grad.float() / 8
    loop = Loop([master])
    loop.tracker.pair_masters([master], [lookalike, half])
    assert loop.tracker.half_weights_of[master][0] is half
    assert loop.step().edit.factor == pytest.approx(1 / 8)
