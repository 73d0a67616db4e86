"""Takes checksums of an optimizer's tensors as a step begins, to compare them with what came before and after."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch

from halfcheck.record.step import ShardKey, StateChange, StepCount
from halfcheck.script.framework import Shard
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.shards import OwnedParams, Weight
from halfcheck.script.probe.sketches import GradientSketch
from halfcheck.spec.precision import HALF, is_finite
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import LazyTensor, load
from halfcheck.tensors.values import digest, is_empty, local, same


class OptimizerSnapshot:
    """Checksums of the masters that an optimizer updates on this rank, and of their state, from the start of a step.

    A *kind* below is `MASTER` or a key of the optimizer's state, such as "exp_avg".
    """

    def __init__(
        self,
        params: OwnedParams,
        state_of: Callable[[torch.Tensor], Mapping[str, Any]],
        names: WeightNames,
        earlier: Mapping[torch.Tensor, LazyTensor] | None = None,
    ) -> None:
        """`earlier` has the masters from before a step that is noticed only after it was taken."""
        self._params = params
        self._state_of = state_of
        self._names = names
        self._earlier = earlier or {}
        self._is_current: dict[Weight, bool] = {}
        self._compared: set[Leaf] = set()
        self.working_digests: dict[str, int] = {}
        """A checksum of each weight that a forward pass read from a copy, and not from the master itself."""
        self._shard_digests = {tensor: self._digests_of(tensor, self._before(tensor)) for tensor in params}
        self._digests_before = self._state_digests()
        self._counts_before = self._step_counts()
        self.dummy_step = self._find_dummy_step()
        """The name of a weight whose state was that of one step on a zero gradient, if there is one."""

    def name_of(self, tensor: torch.Tensor) -> str:
        """Return the name of the first weight that has elements in this tensor."""
        shards = self._params[tensor]
        first = next((shard for shard in shards if shard.length), shards[0])
        return self._names[first.weight]

    def split_by_shard(self, gradients: Mapping[torch.Tensor, GradientSketch | None]) -> dict[ShardKey, Any]:
        """Return the part of each of these tensors' gradients that belongs to each shard of a weight."""
        parts = {}
        for tensor, gradient in gradients.items():
            for index, (key, _) in enumerate(self._keyed_shards(tensor)):
                parts[key] = gradient and gradient.parts[index]
        return parts

    def digests_before(self) -> dict[ShardKey, int]:
        """Return a checksum of each shard of the masters, as they were when the step began."""
        return {key: checksum for digests in self._shard_digests.values() for key, checksum in digests.items()}

    def digests_now(self) -> dict[ShardKey, int]:
        return {key: checksum for x in self._params for key, checksum in self._digests_of(x, local(x)).items()}

    def changes(self) -> Iterator[StateChange]:
        """Yield each tensor that has changed since the step began."""
        for tensor, before in self._shard_digests.items():
            if self._digests_of(tensor, local(tensor)) != before:
                yield StateChange(MASTER, self.name_of(tensor))
        for (kind, tensor), checksum in self._state_digests().items():
            if checksum != self._digests_before.get((kind, tensor)):
                yield StateChange(kind, self.name_of(tensor), is_new=(kind, tensor) not in self._digests_before)

    def non_finite(self) -> Iterator[StateChange]:
        """Yield each tensor that now holds an infinity or a NaN."""
        for kind, tensor, value in self._float_tensors():
            if not is_finite(value):
                yield StateChange(kind, self.name_of(tensor))

    def overcounted(self) -> Iterator[StepCount]:
        """Yield each weight whose step count rose by more than 1."""
        for tensor, count in self._step_counts().items():
            expected = self._counts_before.get(tensor, 0) + 1
            if count > expected:
                yield StepCount(self.name_of(tensor), count, expected)

    def has_compared(self, leaves: Iterable[Leaf]) -> bool:
        return self._compared.issuperset(leaves)

    def compare_with_masters(self, leaves: Iterable[Leaf], last_step: int) -> None:
        """Note whether forward passes read the values that the masters hold. Call this before the update.

        `last_step` is the index of this optimizer's previous step, among the steps of all optimizers.
        """
        masters = self._masters_by_weight()
        for leaf in (leaf for leaf in leaves if leaf not in self._compared):
            self._compared.add(leaf)
            contents = cache(leaf.contents.load)
            for shard in leaf.shards:
                if shard.weight not in masters or shard.length < shard.shape.numel():
                    continue
                master, own = masters[shard.weight]
                name = self._names[shard.weight]
                if leaf.tensor is not master and name not in self.working_digests:
                    self.working_digests[name] = digest(shard.of(contents()))
                # The script may move a weight itself between the passes and the step, as SAM does.
                read_master_itself = leaf.tensor is master and leaf.steps_before > last_step
                if read_master_itself or self._is_current.get(shard.weight):
                    self._is_current[shard.weight] = True
                else:
                    read, held = shard.of(contents())[own.start :][: own.length], own.of(self._before(master))
                    self._is_current[shard.weight] = _is_cast_of(read.to(held.device), held)

    def stale_weights(self) -> list[str]:
        """Return the names of the weights for which every forward pass read other values than the master holds."""
        return [self._names[weight] for weight in self._masters_by_weight() if not self._is_current.get(weight, True)]

    def _before(self, master: torch.Tensor) -> torch.Tensor:
        return load(self._earlier[master]) if master in self._earlier else local(master)

    def _digests_of(self, master: torch.Tensor, values: torch.Tensor) -> dict[ShardKey, int]:
        return {key: digest(shard.of(values)) for key, shard in self._keyed_shards(master)}

    def _masters_by_weight(self) -> dict[Weight, tuple[torch.Tensor, Shard]]:
        return {shard.weight: (tensor, shard) for tensor, shards in self._params.items() for shard in shards}

    def _keyed_shards(self, tensor: torch.Tensor) -> Iterator[tuple[ShardKey, Shard]]:
        for shard in self._params[tensor]:
            if shard.length:
                yield (self._names[shard.weight], shard.start, shard.length), shard

    def _find_dummy_step(self) -> str | None:
        has_moments = any(key.startswith("exp_avg") for tensor in self._params for key in self._state_of(tensor))
        if not has_moments or self._digests_before:
            return None
        return next((self.name_of(tensor) for tensor, count in self._counts_before.items() if count == 1), None)

    def _state_digests(self) -> dict[tuple[str, torch.Tensor], int]:
        # State that is all zeros counts as none, since optimizers create theirs at different times.
        return {
            (kind, tensor): digest(value)
            for kind, tensor, value in self._float_tensors()
            if kind not in (MASTER, "step") and not is_empty(value)
        }

    def _step_counts(self) -> dict[torch.Tensor, int]:
        counts = {tensor: self._state_of(tensor).get("step") for tensor in self._params}
        return {tensor: int(count) for tensor, count in counts.items() if count is not None}

    def _float_tensors(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Yield the kind, the master and the present value of each master and each float tensor in its state."""
        for tensor in self._params:
            for kind, value in {MASTER: tensor, **self._state_of(tensor)}.items():
                if torch.is_tensor(value) and value.is_floating_point():
                    yield str(kind), tensor, local(value)


def _is_cast_of(read: torch.Tensor, master: torch.Tensor) -> bool:
    # A weight may also travel between ranks in half precision, and be widened again.
    return any(same(read, master.to(dtype).to(read.dtype)) for dtype in (read.dtype, *HALF))
