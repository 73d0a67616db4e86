"""A step's window says which backward passes count, which were lost, and which should have been cleared."""

import pytest
import torch

from tests.script.probe.loop import Loop, weight

ONES = [1.0, 1.0, 1.0]


def test_a_step_without_any_gradient_is_empty():
    w = weight()
    w.grad = torch.zeros(3)
    assert Loop([w]).step().is_empty


def test_a_gradient_that_is_set_by_hand_is_unseen():
    w = weight()
    w.grad = torch.ones(3)
    window = Loop([w]).step()
    assert (window.not_replayable, window.is_empty) == ({w}, False)


def test_a_second_step_on_the_same_gradient_finds_it_left_over():
    w = weight()
    loop = Loop([w])
    loop.backward({w: ONES}, line="train.py:7")
    loop.step()
    window = loop.step()
    assert (window.passes, window.left_over) == ({}, {w: "train.py:7"})


@pytest.mark.parametrize(("line", "is_lost"), [("train.py:1", True), ("train.py:9", False)])
def test_a_cleared_pass_is_a_lost_micro_batch_only_if_it_came_from_the_same_calls(line, is_lost):
    w = weight()
    loop = Loop([w])
    cleared = loop.backward({w: ONES}, line=line)
    w.grad = None
    loop.backward({w: ONES}, line="train.py:1")
    window = loop.step()
    assert window.discarded == [cleared]
    assert window.lost_micro_batches({w}) == ([cleared] if is_lost else [])


def test_a_cleared_pass_that_was_made_for_an_input_is_not_lost():
    w = weight()
    image = weight()
    loop = Loop([w])
    attack = loop.backward({w: ONES, image: ONES})
    w.grad = None
    window = loop.step()
    assert (window.discarded, window.lost_micro_batches({w})) == ([attack], [])


@pytest.mark.parametrize("clears", [True, False])
def test_a_discriminator_must_clear_what_the_generators_pass_left(clears):
    generator = weight()
    discriminator = weight()
    loop = Loop([generator], [discriminator])
    loop.backward({generator: ONES, discriminator: ONES}, line="train.py:3")
    loop.step(0)
    if clears:
        discriminator.grad = None
    loop.backward({discriminator: ONES}, line="train.py:6")
    window = loop.step(1)
    assert window.left_over == ({} if clears else {discriminator: "train.py:3"})
    assert window.lost_micro_batches({generator, discriminator}) == []


def test_two_optimizers_may_share_one_pass():
    body = weight()
    head = weight()
    loop = Loop([body], [head])
    shared = loop.backward({body: ONES, head: ONES})
    assert loop.step(0).passes == {shared: {body}}
    window = loop.step(1)
    assert (window.passes, window.left_over) == ({shared: {head}}, {})
