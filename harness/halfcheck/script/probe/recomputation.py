"""Compares the two runs of each checkpointed block, to explain a gradient that is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from halfcheck.record.loop import Recomputation
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.shards import Weight, weights_of
from halfcheck.tape.schemas import name_of_operator, schema_of
from halfcheck.tensors.values import digest, local
from halfcheck.torch_internals import tree_leaves


@dataclass
class BlockRun:
    """One run of a checkpointed block. Without reentrancy, the second run stops once it has all that it needs."""

    weights: set[torch.Tensor] = field(default_factory=set)
    draws: list[int] = field(default_factory=list)
    """A checksum of each random result."""
    products: list[torch.Size] = field(default_factory=list)
    """The shape of each matrix product."""
    results: list[int] | None = None
    """A checksum of each tensor that the block returned, if it ran to its end."""


@dataclass(kw_only=True)
class CheckpointWrappers:
    """The wrapper of `torch.utils.checkpoint.checkpoint`."""

    patcher: Patcher
    recorder: ScriptRecorder
    frameworks: Frameworks
    _found: dict[tuple[str, Any], set[Weight]] = field(default_factory=dict)  # by place and cause

    def checkpoint(self, original: Call, function: Call, *args: Any, **kwargs: Any) -> Any:
        if not (self.recorder.is_started and torch.is_grad_enabled()):
            return original(function, *args, **kwargs)
        place, runs = callers.source_line(), list[BlockRun]()
        is_reentrant = kwargs.get("use_reentrant") is not False
        is_cut_off = is_reentrant and not any(getattr(argument, "requires_grad", False) for argument in args)

        def block(*block_args: Any, **block_kwargs: Any) -> Any:
            run = BlockRun()
            runs.append(run)
            try:
                return self._run(run, lambda: function(*block_args, **block_kwargs))
            finally:
                if len(runs) > 1:
                    self._compare(place, runs[0], runs.pop())
                elif is_cut_off:
                    self._note(place, "no_input_needs_gradient", run.weights)

        return original(block, *args, **kwargs)

    def take_findings(self, names: WeightNames) -> list[Recomputation]:
        found, self._found = self._found, {}
        names.learn(weight for weights in found.values() for weight in weights)
        return [
            Recomputation(place, cause, frozenset(names[weight] for weight in weights))
            for (place, cause), weights in found.items()
        ]

    def _run(self, run: BlockRun, block: Callable[[], Any]) -> Any:
        def on_operator(operator: Any, tensors: list[torch.Tensor], result: Any) -> None:
            run.weights.update(x for x in tensors if isinstance(x, nn.Parameter) and x.requires_grad)
            if name_of_operator(operator).endswith("mm") and torch.is_tensor(result):
                run.products.append(result.shape)
            if operator.namespace == "aten" and schema_of(operator).draws:
                run.draws += self._digests(result[-1] if isinstance(result, tuple) else result)

        with self.recorder.reporting_to(on_operator):
            result = block()
        run.results = self._digests(result)
        return result

    def _digests(self, result: Any) -> list[int]:
        with self.patcher.unobserved():
            return [digest(local(x)) for x in tree_leaves(result) if torch.is_tensor(x) and is_plain(x)]

    def _compare(self, place: str, first: BlockRun, second: BlockRun) -> None:
        if any(one != other for one, other in zip(first.draws, second.draws, strict=False)):
            self._note(place, "other_draws", first.weights)
        elif second.results is not None and first.weights - second.weights:
            self._note(place, "other_weights", first.weights - second.weights)
        elif second.results is not None and (second.results, second.products) != (first.results, first.products):
            self._note(place, "other_result", first.weights)

    def _note(self, place: str, cause: str, tensors: set[torch.Tensor]) -> None:
        with self.patcher.unobserved():
            weights = {weight for tensor in tensors for weight in weights_of(self.frameworks.shards(tensor))}
        self._found.setdefault((place, cause), set()).update(weights)
