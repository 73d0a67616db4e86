"""Takes checksums of the data that a forward pass read, so that the judge can see whether ranks get the same."""

from collections.abc import Iterator

import torch
from torch import nn

from halfcheck.script.probe.provenance import Leaf, Provenance
from halfcheck.tape.tape import Constant, Tape
from halfcheck.tensors.store import FileTensor, LazyTensor, flattened
from halfcheck.tensors.values import digest

SAMPLE_SIZE = 2**14  # the first elements of each tensor


def of_pass(tape: Tape, leaves: list[Leaf], provenance: Provenance) -> list[int]:
    """Dropout masks are left out, since ranks that draw different ones may still have the same data."""
    inputs = [leaf.contents.load() for leaf in leaves if not isinstance(leaf.tensor, nn.Parameter)]
    return [digest(flattened(tensor)[:SAMPLE_SIZE]) for tensor in (*inputs, *_constants(tape, provenance))]


def _constants(tape: Tape, provenance: Provenance) -> Iterator[LazyTensor]:
    for operator in tape.operators:
        masks = [at for at, origin in provenance.origins.get(operator, {}).items() if origin.dropout]
        for at, argument in enumerate(operator.args):
            if at in masks:
                continue
            if isinstance(argument, Constant) and isinstance(argument.value, FileTensor):  # else a frozen weight
                yield argument.value
            elif torch.is_tensor(argument) and argument.layout == torch.strided and argument.numel() > 1:
                yield argument
