"""Builds the `TapedPass` of a backward pass that is about to run, from what the recorder has seen."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.kernels import CompiledGraph
from halfcheck.record.loop import Setup
from halfcheck.replay import kernels, noise, operators, tensor_cores
from halfcheck.replay.differences import SMALLEST_ERROR
from halfcheck.script.framework import Engine
from halfcheck.script.probe import callers, data_digests, losses
from halfcheck.script.probe.carried import CarriedFactors
from halfcheck.script.probe.distributed import world_size
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.passes import ScriptHook, TapedPass
from halfcheck.script.probe.patcher import Patcher
from halfcheck.script.probe.promises import Promises
from halfcheck.script.probe.provenance import SCALER, Leaf
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.shards import weight_shapes
from halfcheck.script.probe.unwatched import UnwatchedSteps
from halfcheck.script.probe.usage import UsageTracker
from halfcheck.spec.precision import HALF
from halfcheck.tape.recorder import aten
from halfcheck.tape.schemas import JUMPS, name_of_operator
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed
from halfcheck.tensors.values import own_part

CHOICES = ("argmax", "argmin", "argsort", "kthvalue", "sort", "topk", *JUMPS)


@dataclass(kw_only=True)
class PassTaper:
    """Joins a loss's tape with what else is known of its backward pass: its leaves, its factors and its promise."""

    link: Link
    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    frameworks: Frameworks
    promises: Promises
    optimizers: OptimizerRegistry
    scalers: ScalerRegistry
    usage: UsageTracker
    doubts: Doubts
    unwatched: UnwatchedSteps
    carried: CarriedFactors

    def tape(self, roots: list[torch.Tensor], root_gradients: list[Any], inputs: list[Any]) -> TapedPass:
        """Return the pass that `torch.autograd.backward(roots, root_gradients, inputs=inputs)` is about to make."""
        has_root_gradient = any(gradient is not None for gradient in root_gradients)
        # The recorder must see this sum, so it is computed before the unobserved part.
        total = _as_one_loss(roots, root_gradients) if len(roots) > 1 or has_root_gradient else roots[0]
        with self.patcher.unobserved():
            tape = self.recorder.tape_of(self.recorder.value_of(total))
            leaves, constant_leaves = self._split_leaves(tape, _values_with_gradient(tape), inputs)
            engines = self._engines_behind(leaves)
            started_by_framework = self.frameworks.made_this_call()
            promise = self.promises.begin_backward_pass(started_by_framework)
            if promise is None and engines:
                promise = engines[0].promise
            root_value = own_part(total).sum().item()
            loss = losses.take_apart(
                tape,
                self.recorder.provenance,
                value=root_value,
                is_framework_module=self.frameworks.is_framework_module,
                engine_scale=self._loss_scale_of(engines),
                target_count=promise.count if promise else None,
            )
            taped = TapedPass(
                tape=tape,
                leaves=leaves,
                constant_leaves=constant_leaves,
                root_value=root_value,
                loss=loss,
                promise=promise,
                source_line=callers.source_line(),
                call_stack=callers.call_stack_hash(),
                steps_before=self.recorder.steps,
                scaler=self.scalers.last_used if self._has_scaler_factor(tape) else None,
                graphs=self.recorder.provenance.graphs_of(tape.operators),
            )
            self.carried.add_to(taped, started_by_framework)
        return taped

    def admit(self, taped: TapedPass) -> None:
        """Take note of a pass whose gradient can end up in a step."""
        differentiable = _values_with_gradient(taped.tape)
        self._require_whole_history(differentiable)
        self.usage.add(taped, self._detached_leaves(taped, differentiable), self.optimizers.owned_weights())
        if world_size() > 1:
            taped.log = self.recorder.exchanges.log
            taped.log.passes.append(taped)
            taped.data = data_digests.of_pass(taped.tape, list(taped.leaves.values()), self.recorder.provenance)
        if self.recorder.inputs:
            taped.inputs = self.recorder.inputs.take(taped.tape)
        gradients = (leaf.tensor.grad for leaf in taped.leaves.values() if leaf.tensor.grad is not None)
        taped.accumulates_in = next((each.dtype for each in gradients if each.dtype in HALF), None)
        self._note_limits(taped)
        self._note_kernels(taped.tape)

    def _require_whole_history(self, differentiable: set[Value]) -> None:
        for value, description in self.recorder.provenance.untaped.items():
            if value in differentiable and not self.unwatched.excuse_step():
                self.link.cannot_follow(
                    f"a part of the loss, which ends in {description}, could not be taped. It was computed by a kernel "
                    "that bypasses torch's operators, on a tensor subclass with operators of its own, in another "
                    f"thread, or before any optimizer existed{_hint_at_data_parallel()}"
                )

    def _split_leaves(
        self, tape: Tape, differentiable: set[Value], inputs: list[Any]
    ) -> tuple[dict[Value, Leaf], dict[Value, Leaf]]:
        """Return the leaves that get a gradient and those that do not, and put the leaves' hooks on the tape."""
        chosen = {id(tensor) for tensor in inputs}
        with_gradient = {}
        without_gradient = {}
        for value in tape.weights:
            leaf = self.recorder.provenance.leaves[value]
            is_chosen = not chosen or id(leaf.tensor) in chosen
            if value in differentiable and leaf.tensor.requires_grad and is_chosen:
                with_gradient[value] = leaf
            else:
                without_gradient[value] = leaf
            hooks = torch_internals.gradient_hooks(leaf.tensor)
            tape.hooks[value] = [hook for hook in hooks if isinstance(hook, ScriptHook)]
        return with_gradient, without_gradient

    def _engines_behind(self, leaves: dict[Value, Leaf]) -> list[Engine]:
        weights = {weight for leaf in leaves.values() for weight in leaf.weights}
        views = self.optimizers.views()
        return [view.engine for view in views if view.engine and not weights.isdisjoint(weight_shapes(view.params))]

    def _has_scaler_factor(self, tape: Tape) -> bool:
        modules = self.recorder.provenance.factor_modules
        return any(modules.get(operator) == SCALER for operator in tape.operators)

    def _loss_scale_of(self, engines: list[Engine]) -> float | None:
        for engine in engines:
            if engine.scaler:
                return self.scalers.reader(engine.scaler).read().scale
        return None

    def _detached_leaves(self, taped: TapedPass, differentiable: set[Value]) -> Iterator[tuple[Leaf, str]]:
        """Yield the leaves that the loss depends on past a detach or a graph break, each with the line of that."""
        provenance = self.recorder.provenance
        operators = taped.tape.operators
        remaining = {value: leaf for value, leaf in taped.constant_leaves.items() if value not in differentiable}
        for operator in reversed(operators):
            if remaining and operator in provenance.detach_lines:
                behind = needed(operators, filter(None, operator.outputs))
                for value in flat(earlier.inputs for earlier in behind):
                    if value in remaining:
                        yield remaining.pop(value), provenance.detach_lines[operator]
        for value, graph_break in provenance.graph_breaks.items():
            if value in differentiable:
                for leaf in graph_break.leaves:
                    yield leaf, graph_break.source_line

    def _note_limits(self, taped: TapedPass) -> None:
        """Note what a replay of this pass cannot check, and why it might differ from the script without a fault."""
        if any(leaf.tensor.is_complex() for leaf in taped.leaves.values()):
            self.setup.not_seen.add("the imaginary part of a complex weight's gradient, and that weight's update")
        this_pass = f"the backward pass at {taped.source_line}"
        for reason in _ways_to_differ(taped.tape, self.recorder.provenance.compiled):
            self.doubts.cover(reason, taped.reached)
        if len(self._engines_behind(taped.leaves)) > 1:
            self.doubts.cover(f"{this_pass} reaches the weights of several engines", taped.reached)
        if self.scalers.last_used and taped.loss.scale == 1 and self.carried.may_hold_scale(taped):
            self.doubts.cover(f"{this_pass} reads a gradient that may hold the loss scale", taped.reached)

    def _note_kernels(self, tape: Tape) -> None:
        """Note the operators that may have used TF32, and those that earlier replays had to run in half precision."""
        self.setup.not_seen.update(kernels.not_judged())
        for operator in tape.operators:
            kind = operators.traits_of(operator.function).tf32_setting
            if kind and tensor_cores.settings_for(operator, tape):
                self.setup.tf32.add(kind)


def _hint_at_data_parallel() -> str:
    if world_size() > 1 or not torch.cuda.is_initialized() or torch.cuda.device_count() < 2:
        return ""
    return (
        ". DataParallel computes in other threads, and a Trainer without a launcher uses it where it sees several "
        "GPUs. Set CUDA_VISIBLE_DEVICES=0, or pass --world-size"
    )


def _ways_to_differ(tape: Tape, compiled: dict[Operator, CompiledGraph]) -> Iterator[str]:
    """Yield each way in which a right compiled graph may have taken another path than its eager twin."""
    if not compiled:
        return
    is_in_fp32 = not any(value.dtype in HALF for value in tape.uses)
    for operator in tape.operators:
        graph = compiled.get(operator)
        if graph and graph.draws_differ:
            yield f"the compiled code at {graph.place} draws other random numbers than eager code. Pass --eager"
        elif graph and graph.error and name_of_operator(operator.function) in CHOICES:
            yield f"the compiled code at {graph.place} may have broken a near tie in another way. Pass --eager"
        elif graph and is_in_fp32 and noise.MARGIN * noise.unit(torch.float32) < graph.error <= SMALLEST_ERROR:
            yield f"the compiled code at {graph.place} seems to compute with fewer bits than fp32. Pass --eager"


def _as_one_loss(roots: list[torch.Tensor], root_gradients: list[Any]) -> torch.Tensor:
    """Return the scalar whose gradient is that of a backward pass from these roots with these gradients."""
    total: Any = 0
    with torch.enable_grad():
        for root, gradient in zip(roots, root_gradients or [None] * len(roots), strict=True):
            weighted = root.float() if gradient is None else root.float() * gradient.detach()
            total = total + weighted.sum()
    return total


def _values_with_gradient(tape: Tape) -> set[Value]:
    """Return the values into which the gradient of the tape's loss flows."""
    return {tape.loss, *flat(operator.inputs for operator in differentiated_operators(tape))}


def differentiated_operators(tape: Tape) -> list[Operator]:
    """Return the operators through which the gradient of the tape's loss flows."""
    passing = [call for call in tape.operators if call.differentiable and call.function is not aten.detach.default]
    return needed(passing, [tape.loss])
