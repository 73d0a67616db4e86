"""Summarizes an optimizer's weights, gradients and state around one step, for the run's fingerprint."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from halfcheck.record.step import ShardKey
from halfcheck.record.summaries import PassInputs, ShardCourse, ShardSummary, StepSummaries
from halfcheck.replay import short_sketch, sketch
from halfcheck.script.framework import Shard
from halfcheck.script.probe import seeding
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.shards import OwnedParams, Weight, weight_shapes
from halfcheck.script.probe.window import AccumulationWindow
from halfcheck.spec.precision import DTYPES, name_of
from halfcheck.tensors.store import LazyTensor, load
from halfcheck.tensors.values import inner, is_empty, local, local_gradient, norm
from halfcheck.torch_internals import local_tensor

FINGERPRINT = "HALFCHECK_RUN_FINGERPRINT"
CHUNK = 2**18  # elements


def are_wanted() -> bool:
    return bool(os.environ.get(FINGERPRINT))


class Summarizer:
    """Is made as a step begins. Until it ends, each `ShardSummary` here holds a long sketch, for the inner products."""

    def __init__(
        self,
        params: OwnedParams,
        state_of: Callable[[torch.Tensor], Mapping[str, Any]],
        names: WeightNames,
        earlier: Mapping[torch.Tensor, LazyTensor],
    ) -> None:
        """`earlier` has the masters from before a step that is noticed only after it was taken."""
        self._params, self._state_of, self._names = params, state_of, names
        self._before: dict[Shard, ShardSummary] = {}
        self._received: dict[Shard, ShardSummary] = {}
        for master in params:
            self._before |= _of_shards(load(earlier[master]) if master in earlier else local(master), params[master])
        self._had_state = {master for master in params if not all(map(is_empty, self._moments(master).values()))}

    def note_gradient(self, master: torch.Tensor, multiplier: float) -> None:
        """Note the gradient that an optimizer is about to use, and to multiply by this number."""
        assert master.grad is not None
        for shard, (values, size, checksum) in _of_shards(local_gradient(master), self._params[master]).items():
            self._received[shard] = ShardSummary(values * multiplier, size * abs(multiplier), checksum)

    def note_gradients_of(self, window: AccumulationWindow) -> None:
        """Take it that an update by hand has used these gradients, unscaled and as torch has clipped them."""
        scale = 1.0 if window.unscaled else max((taped.loss.scale for taped in window.passes), default=1.0)
        factor = math.prod(clip.kept for clip in window.clips) / scale
        for master, gradient in window.gradients.items():
            shards = (shard for shard in self._params[master] if shard.length)
            for shard, part in zip(shards, gradient.times(factor).parts if gradient else (), strict=False):
                self._received[shard] = ShardSummary(part.values, part.norm, 0)

    def finish(
        self, groups: list[dict[str, Any]], passes: list[PassInputs], frozen: Mapping[torch.Tensor, Shard]
    ) -> StepSummaries:
        frozen_shards = {}
        for weight, shard in frozen.items():
            frozen_shards[self._key(shard)] = _short(_of_shards(local(weight), [shard])[shard])
        return StepSummaries(
            shards={key: course for master in self._params for key, course in self._courses(master)},
            frozen=frozen_shards,
            frozen_shapes={self._names[shard.weight]: shard.shape for shard in frozen.values()},
            frozen_dtypes={name_of(weight.dtype) for weight in frozen},
            state_dtypes={name_of(x.dtype) for master in self._params for x in self._moments(master).values()},
            hyperparameters=[{key: x for key, x in group.items() if _is_plain_setting(x)} for group in groups],
            passes=passes,
            seed=seeding.seed_in_use(),
        )

    def frozen_weights(self, frameworks: Frameworks, owned: Collection[Weight]) -> dict[torch.Tensor, Shard]:
        """Return the other weights of the models that train, unless they are quantized or kept in flat buffers."""
        owners = self._names.owners
        models = dict.fromkeys(owners[weight].model for weight in weight_shapes(self._params) if weight in owners)
        frozen: dict[torch.Tensor, Shard] = {}
        for weight in (each for model in models for each in model.parameters()):
            if weight.requires_grad or weight in owned or weight.dtype not in DTYPES.values():
                continue
            shard = frameworks.shards(weight)[0]
            if is_plain(local_tensor(weight)) and shard.weight is weight and shard.length:
                frozen[weight] = shard
        self._names.learn(frozen)
        return frozen

    def _courses(self, master: torch.Tensor) -> Iterator[tuple[ShardKey, ShardCourse]]:
        shards = self._params[master]
        moments = {key: _of_shards(moment, shards) for key, moment in self._moments(master).items()}
        count = self._state_of(master).get("step")
        for shard, after in _of_shards(local(master), shards).items():
            before, received = self._before[shard], self._received.get(shard)
            move = after.values - before.values
            course = ShardCourse(
                before=_short(before),
                update=_short(ShardSummary(move, norm(move), after.checksum)),
                received=received and _short(received),
                descent=inner(received.values, move) if received else None,
                state={key: _short(summaries[shard]) for key, summaries in moments.items()},
                count=None if count is None else int(count),
                had_state=master in self._had_state,
            )
            yield self._key(shard), course

    def _moments(self, master: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the entries of a master's state that have a number for each of its elements."""
        tensors = {str(key): x for key, x in self._state_of(master).items() if torch.is_tensor(x) and key != "step"}
        floats = {key: local(x) for key, x in tensors.items() if is_plain(local_tensor(x)) and x.is_floating_point()}
        return {key: x for key, x in floats.items() if x.shape == local(master).shape}

    def _key(self, shard: Shard) -> ShardKey:
        return self._names[shard.weight], shard.start, shard.length


def _of_shards(tensor: torch.Tensor, shards: list[Shard]) -> dict[Shard, ShardSummary]:
    elements = tensor.real.reshape(-1)
    summaries = {}
    for shard in (each for each in shards if each.length):
        own = shard.of(elements)
        long = sketch.of_shard(*shard.laid_out(own), shard.shape.numel())
        summaries[shard] = ShardSummary(long.to("cpu", copy=True), norm(own), _checksum(own))
    return summaries


def _short(summary: ShardSummary) -> ShardSummary:
    return summary._replace(values=short_sketch.shorten(summary.values))


def _checksum(elements: torch.Tensor) -> int:
    """Return a sum over the elements' bits, which is the same however they are sharded and whatever their dtype."""
    total = 0
    for chunk in elements.split(CHUNK):
        words = (chunk.float() + 0).view(torch.int32)  # adding 0 turns -0 into 0
        mixed = words ^ (words >> 15)
        total += int((mixed * mixed + words).sum(dtype=torch.int32))
    return total


def _is_plain_setting(value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return bool(parts) and all(isinstance(part, int | float) for part in parts)
