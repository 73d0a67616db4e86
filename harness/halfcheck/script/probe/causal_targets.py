"""Measures how far ahead of the last token that a prediction can see its target lies. For the next token, that is 1.

The targets are matched against the tokens that went into the model. Which tokens one prediction sees is then measured
by its gradient, so it does not matter how the script has sliced its logits or its labels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from halfcheck.replay import logits
from halfcheck.replay.replay import Replay
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.terms import arguments_of
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator, Value, needed

SHIFTS = (1, 0, 2, -1, 3)
FEWEST_TARGETS = 8  # among which chance is no explanation


@dataclass(frozen=True)
class Match:
    """The targets of a cross-entropy are the model's input tokens, this many positions further on."""

    loss: Operator
    tokens: torch.Tensor
    time_axis: int
    shift: int
    samples: dict[int, int]
    """Two targets of one sequence: the position of each, and its index among the flattened targets."""


def target_offset(taped: TapedPass, inputs: list[torch.Tensor]) -> int | None:
    """`inputs` are the tokens that embeddings have looked up. A model with several heads counts by its best one."""
    losses = [each for each in taped.tape.operators if name_of_operator(each.function).startswith("nll_loss")]
    offsets = []
    for match in (each for loss in losses for tokens in inputs for each in _matches(loss, tokens)):
        offsets.append(_offset(taped, match))
        if 1 in offsets:
            return 1
    return next((offset for offset in offsets if offset is not None), None)


def _offset(taped: TapedPass, match: Match) -> int | None:
    """One target proves nothing: an encoder that sees a whole padded row may just happen to end beside it."""
    offsets = set()
    for position in match.samples:
        last_seen = _last_position_seen(taped, match, position)
        if last_seen is None:
            return None
        offsets.add(position + match.shift - last_seen)
        if offsets == {1}:
            break  # the usual case, which needs no second replay
    return offsets.pop() if len(offsets) == 1 else None


def _matches(loss: Operator, tokens: torch.Tensor) -> Iterator[Match]:
    arguments = arguments_of(loss)
    targets = arguments["target"].reshape(-1).cpu()
    for time_axis in (1, 0):
        rows = tokens.cpu() if time_axis else tokens.cpu().T
        if len(targets) % len(rows):
            continue
        indices = torch.arange(len(targets))
        indices = indices.view(len(rows), -1) if time_axis else indices.view(-1, len(rows)).T
        for shift in SHIFTS:
            positions = torch.arange(indices.shape[1])
            positions = positions[(positions + shift >= 0) & (positions + shift < rows.shape[1])]
            own = targets[indices[:, positions]]
            counts = own != arguments["ignore_index"]
            if counts.sum() >= FEWEST_TARGETS and (own == rows[:, positions + shift])[counts].all():
                inside = counts & (positions > 0) & (positions < rows.shape[1] - 2)
                row = int(inside.sum(1).argmax())
                usable = positions[inside[row]].tolist()
                if len(usable) > 1:
                    samples = {position: int(indices[row, position]) for position in (usable[-1], usable[0])}
                    yield Match(loss, tokens, time_axis, shift, samples)


def _last_position_seen(taped: TapedPass, match: Match, position: int) -> int | None:
    """Return the last position that one target's loss depends on, or None if the model is not causal."""
    arguments = arguments_of(match.loss)
    target = torch.full_like(arguments["target"], arguments["ignore_index"], memory_format=torch.contiguous_format)
    index = match.samples[position]
    target.view(-1)[index] = arguments["target"].reshape(-1)[index]
    loss = match.loss.outputs[0]
    assert loss
    alone = replace(match.loss, args=(match.loss.args[0], target, *match.loss.args[2:]))
    operators = [alone if each is match.loss else each for each in needed(taped.tape.operators, [loss])]
    seen = torch.zeros(match.tokens.shape[match.time_axis], dtype=torch.bool, device="cpu")

    def note(gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            seen.logical_or_(gradient.ne(0).any(2).any(1 - match.time_axis).cpu())

    def watch(_: Operator, value: Value, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.dim() == 3 and tensor.shape[:2] == match.tokens.shape:
            tensor.register_hook(note)

    tape = logits.in_chunks(replace(taped.tape, operators=operators, loss=loss, hooks={}))
    with in_true_fp32(taped):
        Replay(tape, taped.replay_weights(taped.reached, lambda *_: None), watch=watch).backward(1.0)
    positions = seen.nonzero().flatten().tolist()
    is_causal = len(positions) > 1 and positions[-1] <= position + 1
    return positions[-1] if is_causal else None
