"""Wraps each backward pass of a script: tapes it beforehand, and afterwards notes what it added to the gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.record.loop import REPEATS
from halfcheck.script.probe import callers, overflow
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.hand_updates import HandUpdates
from halfcheck.script.probe.hook_trials import HookTrials
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.pass_taping import PassTaper, differentiated_operators
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.shards import weights_of
from halfcheck.script.probe.stalling import StallDetector
from halfcheck.script.probe.usage import UsageTracker


@dataclass(kw_only=True)
class BackwardWrappers:
    """The wrappers of `torch.autograd.backward`, which `Tensor.backward` calls, and of `torch.autograd.grad`."""

    patcher: Patcher
    recorder: ScriptRecorder
    taper: PassTaper
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    usage: UsageTracker
    doubts: Doubts
    trials: HookTrials
    hand_updates: HandUpdates
    stalls: StallDetector

    def backward(self, original: Call, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        scope = self.recorder.scope
        roots = _as_list(tensors)
        if not all(torch.is_tensor(root) and root.requires_grad for root in roots):
            return original(tensors, *args, **kwargs)  # it is about to raise
        if scope.in_custom_function:
            reason = f"a custom function runs a backward pass of its own, at {callers.source_line()}"
            with self.patcher.unobserved():
                for root in roots:
                    self.doubts.cover_behind(reason, root.grad_fn)
        if scope.in_backward or scope.in_custom_function:
            return original(tensors, *args, **kwargs)
        if not self.recorder.is_started:
            result = original(tensors, *args, **kwargs)
            self.hand_updates.start_taping()
            return result
        if isinstance(kwargs.get("inputs"), Iterator):
            kwargs["inputs"] = list(kwargs["inputs"])
        root_gradients = args[0] if args else kwargs.get("grad_tensors")

        with self.patcher.unobserved():
            self.hand_updates.report_step_if_taken()
        taped = self.taper.tape(roots, _as_list(root_gradients), _as_list(kwargs.get("inputs")))
        with ExitStack() as hooks:
            with self.patcher.unobserved():
                self.hand_updates.before_pass(taped)
                self.taper.admit(taped)
                if not scope.running_pass:  # inside a hook, the gradients may hold a part of the outer pass
                    self._before_pass(taped)
                for view in self.optimizers.views():
                    if hook := overflow.inject_if_due(taped, view):
                        hooks.enter_context(hook)
            with self.recorder.backward_pass(taped.factors):
                result = original(tensors, *args, **kwargs)
        with self.patcher.unobserved():
            self._count_pass(taped)
            self._follow_gradients(taped)
            self._note_spent(taped, args, kwargs)
            self.recorder.prune()
        return result

    def grad(self, original: Call, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Tape a call that returns gradients. It counts as a pass if the script puts those of weights into `.grad`."""
        if isinstance(inputs, Iterator):
            inputs = list(inputs)
        roots = _as_list(outputs)
        scope = self.recorder.scope
        # With `create_graph`, the call is a part of the forward pass, and the recorder tapes its operators.
        create_graph = args[2] if len(args) > 2 else kwargs.get("create_graph")
        if scope.in_backward or scope.in_custom_function or create_graph or kwargs.get("is_grads_batched"):
            return original(outputs, inputs, *args, **kwargs)
        if self._are_gradients(roots):
            return original(outputs, inputs, *args, **kwargs)
        if not all(getattr(root, "requires_grad", False) for root in roots):
            return original(outputs, inputs, *args, **kwargs)
        if not self.recorder.is_started:
            result = original(outputs, inputs, *args, **kwargs)
            self.hand_updates.start_taping()
            return result
        root_gradients = args[0] if args else kwargs.get("grad_outputs")

        with self.patcher.unobserved():
            self.hand_updates.report_step_if_taken()
        taped = self.taper.tape(roots, _as_list(root_gradients), _as_list(inputs))
        with self.patcher.unobserved():
            self.hand_updates.before_pass(taped)
            owned = self.optimizers.owned_weights()
            is_for_weights = any(torch.is_tensor(tensor) and tensor in owned for tensor in _as_list(inputs))
            if is_for_weights:
                self.optimizers.record_script_changes()
                self.taper.admit(taped)
        with self.recorder.backward_pass(taped.factors):
            result = original(outputs, inputs, *args, **kwargs)
        with self.patcher.unobserved():
            self._note_spent(taped, args, kwargs)
            results = list(zip(_as_list(inputs), _as_list(result), strict=True))
            for tensor, gradient in results:
                self.recorder.dataflow.mark_gradient(gradient, taped.factors, tensor)
            if is_for_weights and self.optimizers.has_seen_optimizer:
                self.gradients.after_autograd_grad(taped, results)
            elif is_for_weights:
                self.gradients.after_pass_for_hand_update(taped, results)
        return result

    def _note_spent(self, taped: TapedPass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`args` begins with the gradients of the roots, as it does for both `backward` and `grad`."""
        if not any((*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph"))):
            self.recorder.provenance.spent.update(differentiated_operators(taped.tape))

    def _are_gradients(self, roots: list[Any]) -> bool:
        """A second-order optimizer differentiates the gradients themselves, to estimate the curvature."""
        gradients = {id(tensor.grad) for tensor in self.gradients.histories if tensor.grad is not None}
        return all(id(root) in gradients for root in roots)

    def _before_pass(self, taped: TapedPass) -> None:
        self.optimizers.record_script_changes()
        self.stalls.before_pass(taped)
        self.gradients.before_pass()
        self.usage.before_pass(taped, self.optimizers.owned_weights())
        self.trials.begin_pass()

    def _count_pass(self, taped: TapedPass) -> None:
        """Add a finished pass to the history of each gradient that it reached, or to the list of its engine."""
        reached = []
        for view in self.optimizers.views():
            tensors = [tensor for tensor, shards in view.params.items() if weights_of(shards) & taped.reached]
            if not view.engine:
                reached += tensors
            elif tensors:
                view.tracked.engine_passes.append(taped)
            if tensors and taped.scaler and view.tracked.repeated and view.tracked.provoke in REPEATS:
                view.tracked.repeated.put_in(self.gradients, taped.loss.scale)
        self.gradients.after_pass(taped, dict.fromkeys(reached))  # two optimizers may share a tensor

    def _follow_gradients(self, taped: TapedPass) -> None:
        """Have the dataflow notice what the script does with the gradients that a pass has made."""
        dataflow = self.recorder.dataflow
        for tensor, history in self.gradients.histories.items():
            for holder in self.gradients.holders(tensor):
                dataflow.watch(holder.grad, history.access)
        self.usage.after_pass(dataflow)
        for leaf in taped.leaves.values():
            if leaf.weights.isdisjoint(self.usage.reached):  # an input, or a cached activation
                dataflow.mark_gradient(leaf.tensor.grad, taped.factors, leaf.tensor)


def _as_list(items: Any) -> list[Any]:
    """Return an argument of autograd as a list. It may be None, a tensor, a sequence or a dict."""
    if items is None:
        return []
    if isinstance(items, dict):
        return list(items.values())
    if isinstance(items, Iterable) and not torch.is_tensor(items):
        return list(items)
    return [items]
