"""Rewrites a tape so that large logits are computed, and turned into a loss, a few rows at a time.

The logits of a language model can be larger than all its other activations together. Their rows do not depend on one
another, so a replay in segments then never holds them whole.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay.segments import size_of
from halfcheck.tape.tape import Operator, Tape, Value, flat, new_value

aten = torch.ops.aten

CHUNK_BYTES = 2**25
MOST_CHUNKS = 32  # each of them adds to the whole gradient of the last layer's weight
MEAN, SUM = 1, 2  # the reductions of `nll_loss_forward`
PRODUCTS = (aten.mm.default, aten.addmm.default)
RESHAPES = (aten.view.default, aten.alias.default, torch_internals.UNSAFE_VIEW)


def in_chunks(tape: Tape) -> Tape:
    """Return a tape with the same loss and gradient, on which each large cross-entropy is a sum over chunks."""
    for loss in [operator for operator in tape.operators if _is_large_cross_entropy(operator)]:
        if chain := _chain_to(loss, tape):
            at = tape.operators.index(loss)
            earlier = [operator for operator in tape.operators[:at] if operator not in chain]
            tape = replace(tape, operators=[*earlier, *_chunked(chain, loss), *tape.operators[at + 1 :]])
    return tape


def _is_large_cross_entropy(operator: Operator) -> bool:
    if operator.function is not aten.nll_loss_forward.default or not operator.differentiable:
        return False
    scores, _, class_weights, reduction, _ = operator.args
    is_plain = isinstance(scores, Value) and class_weights is None and reduction in (MEAN, SUM)
    return is_plain and len(scores.shape) == 2 and size_of(scores) > 2 * CHUNK_BYTES


def _chain_to(loss: Operator, tape: Tape) -> list[Operator] | None:
    """Return the operators from the last layer's product to the loss, if nothing else needs their results."""
    producers = {value: operator for operator in tape.operators for value in operator.outputs}
    written = {value.memory for operator in tape.operators for value in operator.written}
    value, chain = loss.args[0], list[Operator]()
    while tape.uses[value] == 1 and not tape.hooks.get(value) and value.memory not in written:
        operator = producers.get(value)
        if not operator or not operator.differentiable or value.shape[-1:] != loss.args[0].shape[-1:]:
            break
        chain.insert(0, operator)
        if operator.function in PRODUCTS:
            return chain if operator not in tape.in_fp8_layers and _can_be_cut(operator, loss, tape) else None
        if not _keeps_rows_apart(operator):
            break
        value = operator.args[0]
    return None


def _keeps_rows_apart(operator: Operator) -> bool:
    if operator.function is torch_internals.LOG_SOFTMAX:
        return len(operator.args[0].shape) == 2 and operator.args[1] in (1, -1)
    return operator.function in (*RESHAPES, torch_internals.TO_COPY)


def _can_be_cut(product: Operator, loss: Operator, tape: Tape) -> bool:
    """Tell whether a product can be made by rows, and as late as the loss is."""
    *bias, hidden, _ = product.args
    between = tape.operators[tape.operators.index(product) : tape.operators.index(loss)]
    is_bias_shared = all(len(getattr(x, "shape", ())) == 1 for x in bias)
    is_total_unused = not tape.uses[loss.outputs[1]] if loss.outputs[1] else True
    return isinstance(hidden, Value) and is_bias_shared and is_total_unused and not any(x.written for x in between)


def _chunked(chain: list[Operator], loss: Operator) -> Iterator[Operator]:
    product, (scores, labels, _, reduction, ignored) = chain[0], loss.args
    *bias, hidden, weight = product.args
    count, width = scores.shape
    rows = max(CHUNK_BYTES * count // size_of(scores), -(-count // MOST_CHUNKS))
    # In fp32, the chunks' gradients add up without rounding, and the sum is rounded once, as the taped one was.
    shared = {x: Value(torch.float32, x.memory, x.shape) for x in (*bias, weight) if isinstance(x, Value)}
    yield from (_call(aten.alias.default, [x], [wide]) for x, wide in shared.items())
    *bias, weight = (shared[x] if isinstance(x, Value) else x for x in (*bias, weight))
    shapes = [(len(chunk), *hidden.shape[1:]) for chunk in labels.split(rows)]
    pieces = [Value(hidden.dtype, hidden.memory, shape) for shape in shapes]
    yield _call(aten.split.Tensor, [hidden, rows], pieces)
    sums = [new_value(torch.float32) for _ in pieces]
    for piece, targets, total in zip(pieces, labels.split(rows), sums, strict=True):
        value = piece
        for operator in (each for each in chain if each.function not in RESHAPES):
            assert operator.outputs[0]
            args = [*bias, piece, weight] if operator is product else [value, *operator.args[1:]]
            value = new_value(operator.outputs[0].dtype, (len(targets), width))
            yield replace(_call(operator.function, args, [value], operator.kwargs), site=operator.site)
        yield _call(loss.function, [value, targets, None, SUM, ignored], [total, None])
    stacked, total = new_value(torch.float32, (len(sums),)), new_value(torch.float32)
    yield _call(aten.stack.default, [sums], [stacked])
    yield _call(aten.sum.default, [stacked], [total])
    yield _call(aten.div.Tensor, [total, (labels != ignored).sum() if reduction == MEAN else 1], loss.outputs[:1])


def _call(function: Any, args: list[Any], outputs: list[Any], kwargs: dict[str, Any] | None = None) -> Operator:
    inputs = [x for x in flat(args) if isinstance(x, Value)]
    return Operator(function, tuple(args), kwargs or {}, inputs, outputs, differentiable=True)
