"""One backward pass of a script, with the tape of the forward pass behind it."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.amp import GradScaler

from halfcheck import torch_internals
from halfcheck.record.kernels import CompiledGraph
from halfcheck.record.passes import Loss
from halfcheck.record.summaries import PassInputs
from halfcheck.replay import kernel_trials, logits, noise, operators, ranges
from halfcheck.replay.interface import Peaks
from halfcheck.replay.replay import Replay, ValueHook
from halfcheck.replay.weights import ReplayWeights, Sink
from halfcheck.script.framework import Shard
from halfcheck.script.probe.dataflow import Access, Carried
from halfcheck.script.probe.parallel.log import ExchangeLog
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.shards import Weight
from halfcheck.spec.objective import Promise
from halfcheck.spec.precision import HALF
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.tape import Tape, Value, flat
from halfcheck.tensors.values import norm


@dataclass(eq=False)
class ScriptHook:
    """A hook that the script has put on a tensor. A replay calls it only if it has been seen to change a gradient."""

    function: Callable[..., Any]
    place: str
    call: Callable[["ScriptHook", torch.Tensor | None], Any]
    """Calls the function for the real backward pass."""
    changes_gradient: bool = False
    communicates: bool = False

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return self.call(self, gradient)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """How a replay departs from the pass that the script made."""

    rewrite: Callable[[Tape], Tape] = lambda tape: tape
    read: Callable[[Leaf], torch.Tensor] | None = None
    """Returns the values of a leaf, in place of those that it had."""
    watch: ValueHook | None = None
    has_other_scale: bool = False
    """Even the script's own hooks and functions are not to be handed gradients under its loss scale."""


@dataclass(eq=False, kw_only=True)
class TapedPass:
    """A backward pass that the script has made, and all that is needed to compute its gradient again in fp32."""

    tape: Tape
    leaves: dict[Value, Leaf]
    """The leaves for which the backward pass computes a gradient."""
    constant_leaves: dict[Value, Leaf]
    """The other leaves that the tape reads."""
    root_value: float
    """The value of the tensor on which `backward` was called, with all its factors."""
    loss: Loss
    promise: Promise | None
    source_line: str
    call_stack: int
    """A hash that is equal for the micro-batches of one loop."""
    steps_before: int
    """The number of steps, of any optimizer, before this pass."""
    scaler: GradScaler | None = None
    """The scaler that has scaled the loss."""
    continues: "TapedPass | None" = None
    """The pass that cached the gradient which this one hands on to the weights."""
    cache_error: float = 0.0
    """How far this pass's results are from the cached ones whose gradient it hands on."""
    graphs: list[CompiledGraph] = field(default_factory=list)
    """The compiled graphs that the forward pass ran."""
    data: list[int] = field(default_factory=list)
    """With several ranks, a checksum of each tensor of data that the forward pass read."""
    inputs: PassInputs = field(default_factory=PassInputs)
    accesses: list[Access] = field(default_factory=list)
    """What the script has done to each gradient that the pass added to."""
    accumulates_in: torch.dtype | None = None
    """The half dtype of the gradients that the pass added to, if it found any."""
    overflowed: bool = False
    """The gradient was not finite when the script cleared it."""
    first_used_in: int | None = None
    """The index of the first step that applied this pass's gradient. All optimizers' steps are counted together."""
    injected_into: Weight | None = None
    """The weight whose gradient halfcheck made infinite in this pass."""
    log: ExchangeLog | None = None
    """With several ranks, all that has been taped between the last step and the next."""
    _exact_losses: list[float] = field(default_factory=list)
    _noisy_losses: list[float] = field(default_factory=list)

    @property
    def origin(self) -> "TapedPass":
        """The pass that began at the script's loss. The judge counts it and all that continue it as one."""
        return self.continues or self

    @property
    def factors(self) -> Carried:
        """What each gradient of this pass holds."""
        return Carried(self.loss.scale, self.loss.factor / self.loss.scale, self.origin)

    @property
    def was_read(self) -> bool:
        """The script's own operators have read a gradient that this pass added to."""
        return any(access.was_read for access in self.accesses)

    @property
    def calls_script(self) -> bool:
        """A replay runs code of the script, which may draw random numbers."""
        has_hook = any(hook.changes_gradient for hook in flat(self.tape.hooks.values()))
        return has_hook or any(isinstance(operator.function, CustomFunction) for operator in self.tape.operators)

    @cached_property
    def reached(self) -> set[Weight]:
        """The weights that get a gradient from this pass."""
        return {weight for leaf in self.leaves.values() for weight in leaf.weights}

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes in which the forward pass computed."""
        dtypes = {value.dtype for value in self.tape.uses}
        for operator in self.tape.operators:
            if isinstance(operator.function, CustomFunction) and operator.function.half:
                dtypes.add(operator.function.half)
        return dtypes

    @property
    def is_kinked(self) -> bool:
        """The tape has an operator whose derivative jumps, so that rounding can flip a part of the gradient."""
        return any(operators.is_kinked(operator.function, self.tape.confirmed) for operator in self.tape.operators)

    def custom_kernels(self) -> set[str]:
        return kernel_trials.custom_kernels(self.tape)

    def replay(
        self,
        weights: Collection[Weight],
        factor: float,
        errors: noise.Noise | None,
        add: Callable[[Shard, torch.Tensor], None],
        variant: Variant | None = None,
    ) -> float:
        """Compute the gradient of the script's loss times `factor` in fp32, and call `add` with each weight's.

        The tape also holds the loss scale and the factors of frameworks. Their product, `loss.factor`, is divided out.
        With `errors`, the replay simulates the rounding of half precision. Return the loss without those factors.
        """
        changes = variant or Variant()
        # The script's own code has to be handed gradients of the size that they had, since it need not be linear.
        at_root, afterwards = factor / self.loss.factor, 1.0
        if self.calls_script and not changes.has_other_scale:
            at_root, afterwards = afterwards, at_root
        leaves_by_name = {self.tape.weights[value]: leaf for value, leaf in self.leaves.items()}

        def add_shards(name: str, gradient: torch.Tensor) -> None:
            whole = gradient if afterwards == 1 else gradient * afterwards
            for shard in leaves_by_name[name].shards:
                if shard.weight in weights:
                    add(shard, shard.of(whole))

        tape = logits.in_chunks(changes.rewrite(self.tape_to_replay))
        read = self.replay_weights(weights, add_shards, changes.read)
        replay = Replay(tape, read, self._rounding(errors), changes.watch)
        loss = replay.loss.item()
        if variant is None:
            self.note_replayed_loss(loss, is_exact=errors is None)
        with torch_internals.other_scale(self.scaler, self.loss.scale) if self.scaler else nullcontext():
            replay.backward(at_root)
        return loss / self.loss.factor

    def note_replayed_loss(self, loss: float, is_exact: bool) -> None:
        (self._exact_losses if is_exact else self._noisy_losses).append(loss)

    def replay_with_all_factors(
        self, errors: noise.Noise | None, watch: ValueHook, note: Callable[[Value, torch.Tensor], None]
    ) -> None:
        """Replay the pass as the script made it. `watch` is shown each result, and `note` each leaf's gradient."""
        values = {name: value for value, name in self.tape.weights.items()}
        weights = self.replay_weights(self.reached, lambda name, gradient: note(values[name], gradient))
        with torch_internals.other_scale(self.scaler, self.loss.scale) if self.scaler else nullcontext():
            Replay(self.tape_to_replay, weights, self._rounding(errors), watch).backward(1.0)

    def gradient_norms(self, at_root: float) -> list[float]:
        """Return the norm of each weight's gradient, without hooks, if the backward pass starts from this number."""
        norms: list[float] = []
        weights = self.replay_weights(self.reached, lambda _, gradient: norms.append(norm(gradient)))
        Replay(replace(self.tape, hooks={}), weights).backward(at_root)
        return norms

    def peaks(self) -> Peaks:
        """Return the largest magnitudes in the forward and the backward pass of the unscaled loss."""
        weights = partial(self.replay_weights, self.reached)
        return ranges.peaks([self.tape_to_replay], weights, 1 / self.loss.factor)

    @property
    def is_faithful(self) -> bool:
        """The replays so far gave the loss that the script had. If not, something happened that the tape lacks."""
        exact = self._exact_losses[0] if self._exact_losses else self.root_value
        spread = max((abs(sample - exact) for sample in self._noisy_losses), default=0.0)
        allowed = noise.MARGIN * spread + noise.SCALAR_ROUNDINGS * self.unit * abs(exact)
        return not abs(self.root_value - exact) > allowed  # a NaN is no evidence against the tape

    @property
    def unit(self) -> float:
        """The relative error of one operator, in the coarsest dtype of the pass."""
        return max(map(noise.unit, self._half_dtypes | {torch.float32}))

    def _rounding(self, errors: noise.Noise | None) -> noise.Rounding | None:
        return noise.Rounding(errors, next(iter(self._half_dtypes), torch.float32)) if errors else None

    @property
    def _half_dtypes(self) -> set[torch.dtype]:
        return self.dtypes & set(HALF)

    @property
    def tape_to_replay(self) -> Tape:
        """The tape without the hooks that only look at gradients, which must not log or count a second time."""
        hooks = {
            value: [hook.function for hook in hooks if isinstance(hook, ScriptHook) and hook.changes_gradient]
            for value, hooks in self.tape.hooks.items()
        }
        return replace(self.tape, hooks=hooks)

    def replay_weights(
        self, weights: Collection[Weight], sink: Sink, read: Callable[[Leaf], torch.Tensor] | None = None
    ) -> ReplayWeights:
        names = self.tape.weights
        values = {
            names[value]: partial(read, leaf) if read else leaf.contents.load
            for value, leaf in (self.leaves | self.constant_leaves).items()
        }
        wanted = {names[value] for value, leaf in self.leaves.items() if not leaf.weights.isdisjoint(weights)}
        return ReplayWeights(values, wanted, sink)
