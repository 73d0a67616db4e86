"""Wraps each backward pass of a script: tapes it beforehand, and afterwards notes what it added to the gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers, overflow
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.pass_taping import PassTaper
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.shards import weights_of


@dataclass(kw_only=True)
class BackwardWrappers:
    """The wrappers of `torch.autograd.backward`, which `Tensor.backward` calls, and of `torch.autograd.grad`."""

    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    taper: PassTaper
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    scalers: ScalerRegistry

    def backward(self, original: Call, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        scope = self.recorder.scope
        if scope.in_custom_function:
            line = callers.source_line()
            self.setup.inconclusive.add(f"a custom function runs a backward pass of its own, at {line}")
        if scope.in_backward or scope.in_custom_function or not self.recorder.is_started:
            return original(tensors, *args, **kwargs)
        roots = _as_list(tensors)
        if not all(torch.is_tensor(root) and root.requires_grad for root in roots):
            return original(tensors, *args, **kwargs)  # it is about to raise
        if isinstance(kwargs.get("inputs"), Iterator):
            kwargs["inputs"] = list(kwargs["inputs"])
        root_gradients = args[0] if args else kwargs.get("grad_tensors")

        taped = self.taper.tape(roots, _as_list(root_gradients), _as_list(kwargs.get("inputs")))
        with ExitStack() as hooks:
            with self.patcher.unobserved():
                self.optimizers.record_script_changes()
                self.gradients.before_pass()
                for view in self.optimizers.views():
                    if hook := overflow.inject_if_due(taped, view):
                        hooks.enter_context(hook)
            with self.recorder.backward_pass():
                result = original(tensors, *args, **kwargs)
        with self.patcher.unobserved():
            self._count_pass(taped)
            self.scalers.scale_read_since_backward = False
            self.recorder.prune()
        return result

    def grad(self, original: Call, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Tape a call that returns gradients of weights. It counts as a pass if the script puts them into `.grad`."""
        if isinstance(inputs, Iterator):
            inputs = list(inputs)
        roots = _as_list(outputs)
        scope = self.recorder.scope
        # With `create_graph`, the call is a part of the forward pass, and the recorder tapes its operators.
        create_graph = args[2] if len(args) > 2 else kwargs.get("create_graph")
        if scope.in_backward or scope.in_custom_function or create_graph or kwargs.get("is_grads_batched"):
            return original(outputs, inputs, *args, **kwargs)
        if not all(getattr(root, "requires_grad", False) for root in roots):
            return original(outputs, inputs, *args, **kwargs)
        with self.patcher.unobserved():
            owned = self.optimizers.owned_weights()
            self.optimizers.record_script_changes()
        if not any(torch.is_tensor(tensor) and tensor in owned for tensor in _as_list(inputs)):
            return original(outputs, inputs, *args, **kwargs)
        root_gradients = args[0] if args else kwargs.get("grad_outputs")

        taped = self.taper.tape(roots, _as_list(root_gradients), _as_list(inputs))
        with self.recorder.backward_pass():
            result = original(outputs, inputs, *args, **kwargs)
        with self.patcher.unobserved():
            self.gradients.after_autograd_grad(taped, zip(_as_list(inputs), result, strict=True))
        return result

    def _count_pass(self, taped: TapedPass) -> None:
        """Add a finished pass to the history of each gradient that it reached, or to the list of its engine."""
        reached = []
        for view in self.optimizers.views():
            tensors = [tensor for tensor, shards in view.params.items() if weights_of(shards) & taped.reached]
            if not view.engine:
                reached += tensors
            elif tensors:
                view.tracked.engine_passes.append(taped)
        self.gradients.after_pass(taped, dict.fromkeys(reached))  # two optimizers may share a tensor


def _as_list(items: Any) -> list[Any]:
    """Return an argument of autograd as a list. It may be None, a tensor, a sequence or a dict."""
    if items is None:
        return []
    if isinstance(items, dict):
        return list(items.values())
    if isinstance(items, Iterable) and not torch.is_tensor(items):
        return list(items)
    return [items]
