"""The reference for one step: a function of its tapes and its weights."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch

from halfcheck.errors import NoReference
from halfcheck.replay import cross_entropy, kernel_trials, logits, operators, ranges
from halfcheck.replay.custom_backward import TrialResult
from halfcheck.replay.interface import Layer, Peaks, Result
from halfcheck.replay.noise import Noise, Rounding
from halfcheck.replay.replay import Replay
from halfcheck.replay.totals import Totals
from halfcheck.replay.weights import ReplayWeights, Sink
from halfcheck.spec.expectations import LossWeights
from halfcheck.spec.precision import HALF, name_of
from halfcheck.tape import randomness
from halfcheck.tape.tape import Operator, Tape, flat
from halfcheck.tensors import room
from halfcheck.tensors.store import TensorStore

Tapes = list[list[Tape]]  # by rank and micro-batch


@dataclass(frozen=True)
class TapedStep:
    """A `Reference` whose tapes, of all ranks, lie in this process."""

    tapes: Tapes
    weights: TensorStore
    trainable: Collection[str]
    precision: torch.dtype
    retape: Callable[[TensorStore], Tapes] | None = None
    """Tapes the step again at other weights. It is given where the stack may have made other choices."""
    loss_weights: LossWeights | None = None
    """The factor on each loss within its rank. By default a rank's micro-batches are averaged."""
    device: torch.device | None = None
    added_terms: float | None = None
    """The factor on all that the model adds to its cross-entropy, if that is not the factor on the whole loss."""

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        rounding = Rounding(noise, self.precision) if noise else None
        totals, ranks, micro_batches = Totals(noise, self.precision), len(self.tapes), len(self.tapes[0])
        layers = (values[0] for tape in self._all() for values in tape.layers.values() if values)
        dtypes, rerouted = {name_of(value.dtype) for value in layers}, self.retape is not None
        half_buffers = {name for name, value in self.tapes[0][-1].buffers.items() if value.dtype in HALF}
        result = Result(TensorStore(), 0.0, {}, half_buffers, dtypes, rerouted or self._is_kinked(), rerouted)
        weights = self._weights(lambda name, gradient: totals.add(name, gradient / ranks))
        for rank, tapes in enumerate(self._tapes_under(rounding)):
            for index in range(micro_batches) if kept is None else kept:
                tape = tapes[index]
                factor = self.loss_weights[rank][index] if self.loss_weights else 1 / micro_batches
                if self.added_terms is not None:
                    tape = cross_entropy.weighted(tape, factor / self.added_terms)
                    factor = self.added_terms
                with replaying():
                    replay = Replay(logits.in_chunks(tape), weights, rounding)
                    replay.backward(scale * factor)
                result.loss += replay.loss.item() * factor / ranks
                if rank == 0:
                    result.buffers = {name: value.cpu() for name, value in replay.buffers().items()}
        result.gradients = totals.over(scale)
        return result

    def reweighted(self, loss_weights: LossWeights) -> Self:
        return replace(self, loss_weights=loss_weights)

    def with_added_terms(self, factor: float) -> Self | None:
        return replace(self, added_terms=factor) if any(map(cross_entropy.has_added_terms, self._all())) else None

    def unfaithful(self) -> list[str]:
        return []  # these tapes come from plain PyTorch, where nothing happens out of the recorder's sight

    def targets(self) -> list[list[tuple[int, int]]]:
        """Return the number of targets, and that of rows, in each micro-batch of each rank."""
        return [[(cross_entropy.targets(tape), cross_entropy.rows(tape)) for tape in tapes] for tapes in self.tapes]

    def backward_trials(self) -> list[tuple[Operator, TrialResult]]:
        """Hold each custom backward pass on the first tape against its forward pass."""
        tape = self.tapes[0][0]
        with randomness.restored():
            return kernel_trials.try_kernels(tape, self._weights(lambda *_: None), kernel_trials.custom_kernels(tape))

    def peaks(self) -> Peaks:
        with replaying():
            return ranges.peaks(self._all(), self._weights, max([1, *flat(self.loss_weights or ())]))

    def layers(self, scale: float) -> list[Layer]:
        with replaying():
            return ranges.layers(self._all(), self.weights, self._weights, scale / len(self.tapes[0]))

    def _all(self) -> Iterator[Tape]:
        return (tape for tapes in self.tapes for tape in tapes)

    def _is_kinked(self) -> bool:
        return any(
            operators.is_kinked(each.function, tape.confirmed) for tape in self._all() for each in tape.operators
        )

    def _weights(self, sink: Sink) -> ReplayWeights:
        return ReplayWeights(self.weights.kept, self.trainable, sink, self.device)

    def _tapes_under(self, rounding: Rounding | None) -> Tapes:
        """Return tapes whose choices are those of a pass that rounded a little differently, where that matters."""
        if not (rounding and self.retape):
            return self.tapes
        shaken = TensorStore()
        for name, x in self.weights.items():
            if x.is_floating_point():
                shaken[name] = rounding.round(x.float(), self.precision).to(x.dtype)
        return self.retape(self.weights | shaken)


@contextmanager
def replaying(kernels: Collection[str] = ()) -> Iterator[None]:
    """Turn any error into `NoReference`. `kernels` names the functions on the tape that are not torch's."""
    try:
        with room.needed_for("a replay in fp32"):
            yield
    except NoReference:
        raise
    except Exception as error:  # the tape holds the workload's own functions, which may raise anything
        suspects = f", which calls {', '.join(sorted(kernels))}," if kernels else ""
        raise NoReference(f"its fp32 replay{suspects} raised {type(error).__name__}: {error}") from error
