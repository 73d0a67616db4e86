"""Notes what each forward pass reads besides the weights: its rows of data, its targets and its random draws."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.summaries import PROJECTIONS, TOKEN_MODULUS, Draw, InputRows, PassInputs, token_hashes
from halfcheck.replay.operators import is_kinked
from halfcheck.replay.sketch import seeded_signs
from halfcheck.script.probe import callers
from halfcheck.tape import randomness
from halfcheck.tape.schemas import name_of_operator, schema_of
from halfcheck.tape.tape import Constant, Tape, flat
from halfcheck.tensors import store
from halfcheck.tensors.values import digest

# For each operator that can be a model's first layer, the positions of its data and of its weight.
LAYERS = {
    "embedding": (1, 0),
    "addmm": (1, 2),
    **dict.fromkeys(("mm", "convolution", "native_batch_norm", "cudnn_batch_norm", "mkldnn_rnn_layer"), (0, 1)),
    "_cudnn_rnn": (0, 1),
    "native_layer_norm": (0, 2),
}
FEATURES_LAST = ("mkldnn_rnn_layer", "_cudnn_rnn", "native_layer_norm")  # each position is a row of its own
INDEX_DRAWS = ("randint", "randint_like", "random", "randperm")  # what they choose shows in the rows
DROPOUTS = ("bernoulli", "native_dropout")
CHOICES = ("argmax", "argmin", "argsort", "kthvalue", "sort", "topk")
SAMPLE_SIZE = 2**12  # the first elements of a draw


class InputWatcher:
    """Is shown each operator outside the backward passes. `take` returns what has come since it was last called."""

    def __init__(self, is_taped: Callable[[Any], bool]) -> None:
        self._is_taped = is_taped
        self._inputs = PassInputs()
        self._first_layer: tuple[str, tuple[int, ...]] | None = None

    def note(self, func: Any, args: Sequence[Any], result: Any, is_training: bool) -> None:
        name, schema = name_of_operator(func), schema_of(func)
        if schema.draws and name not in INDEX_DRAWS and (is_training or not schema.written):  # else it sets up weights
            self._note_draw(name, args, result)
        elif (at := schema.dropout_position) is not None and at < len(args) and args[at]:
            (states,) = randomness.state_for(args[0].device).values()  # fused attention returns no mask
            self._add_draw(digest(torch.cat(states)), "dropout", 1 - args[at])
        elif is_training and name in LAYERS:
            self._note_layer(name, args)
        elif is_training and name in ("nll_loss_forward", "nll_loss2d_forward"):
            targets = args[1][args[1] != args[4]]
            self._inputs.targets += len(targets)
            self._inputs.targets_hash += int(token_hashes(targets).sum())

    def note_whole(self, func: Any, args: Sequence[Any]) -> None:
        """Note a lookup or a loss on DTensors that are split by their vocabulary, whose tokens `note` never sees."""
        name = name_of_operator(func)
        axis = {"embedding": 0, "nll_loss_forward": -1}.get(name)
        if axis is not None and torch_internals.unwrapped(args[0]).shape[axis] != args[0].shape[axis]:
            self.note(func, [args[0], torch_internals.unwrapped(args[1]), *args[2:]], None, is_training=True)

    def take(self, tape: Tape) -> PassInputs:
        inputs, self._inputs, self._first_layer = self._inputs, PassInputs(), None
        inputs.is_kinked = any(is_kinked(operator.function, pinned=False) for operator in tape.operators)
        frozen = {x for operator in tape.operators for x in operator.args if isinstance(x, Constant)}
        inputs.weights = sum(math.prod(x.shape) for x in tape.weights) + sum(x.value.numel() for x in frozen)
        for operator in tape.operators:
            if name_of_operator(operator.function) in CHOICES:
                chosen = sum(int(token_hashes(store.load(indices)).sum()) for indices in operator.kept.values())
                inputs.choices_hash = (inputs.choices_hash or 0) + chosen
            elif name_of_operator(operator.function).endswith("batch_norm"):
                inputs.has_batch_norm |= any(argument is True for argument in operator.args)  # it is training
        return inputs

    def _note_draw(self, name: str, args: Sequence[Any], result: Any) -> None:
        drawn = list(flat([result]))[-1].detach().reshape(-1)
        sample = drawn[:SAMPLE_SIZE] != 0 if name in DROPOUTS else drawn[:SAMPLE_SIZE]
        checksum = zlib.crc32(str(len(drawn)).encode(), digest(sample.int() if name in DROPOUTS else sample))
        if name in DROPOUTS and len(args) > 1 and isinstance(args[1], float):
            self._add_draw(checksum, "dropout", args[1] if name == "bernoulli" else 1 - args[1])
        else:
            is_new_tensor = not any(map(torch.is_tensor, args))
            self._add_draw(checksum, "data" if is_new_tensor and not self._first_layer else "noise")

    def _add_draw(self, checksum: int, use: Any, keep: float | None = None) -> None:
        self._inputs.draws.append(Draw(callers.source_line(), checksum, use, not self._first_layer, keep))

    def _note_layer(self, name: str, args: Sequence[Any]) -> None:
        """Keep the rows of the first layer that gets any, each time that it is called."""
        data, weight = (next(flat([args[position]])) for position in LAYERS[name])
        if weight is None or self._is_taped(data) or data.layout != torch.strided or not data.numel():
            return
        layer = (name, tuple(weight.shape))
        if self._first_layer not in (None, layer) or (self._first_layer is None and _is_no_data(data)):
            return
        self._first_layer = layer
        with torch.no_grad(), torch_internals.disable_autocast():
            if name == "embedding":
                self._inputs.rows.append(_rows_of_tokens(data, len(weight)))
            elif data.is_floating_point():
                self._inputs.rows.append(_rows_of_numbers(data.flatten(0, -2) if name in FEATURES_LAST else data))


def _is_no_data(data: torch.Tensor) -> bool:
    """Tell whether a layer reads mere positions, or one value throughout, such as a type of token."""
    if data.is_floating_point() or not data.dim() or data.shape[-1] < 2:
        return False
    return any(bool((data.diff() == step).all()) for step in (0, 1))


def _rows_of_tokens(tokens: torch.Tensor, vocabulary: int) -> InputRows:
    rows = tokens.flatten(1) if tokens.dim() > 1 else tokens.reshape(-1, 1)
    hashes = token_hashes(rows).sum(1).cpu() % TOKEN_MODULUS
    marks = torch.stack([hashes, torch.full_like(hashes, rows.shape[1])], 1)
    return InputRows("tokens", marks, rows.shape[1], vocabulary)


def _rows_of_numbers(data: torch.Tensor) -> InputRows:
    """An element's sign is a product of one for each axis, so that zeros at the end of any axis change nothing."""
    rows = data.detach().float()
    columns = []
    for projection in range(PROJECTIONS):
        projected = rows
        while projected.dim() > 1:
            signs = seeded_signs(f"row {projection} {projected.dim()}", projected.shape[-1])
            projected = (projected * signs.to(rows.device)).sum(-1)
        columns.append(projected)
    squares = rows.square().reshape(len(rows), -1).sum(1)
    marks = torch.stack([*columns, squares], 1)[squares != 0]  # a row of zeros is padding
    return InputRows("numbers", marks.double().cpu(), math.prod(rows.shape[1:]))
