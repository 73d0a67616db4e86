"""Replays a tape in fp32 under autograd: exactly, or with noise wherever the taped pass rounded."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay import kernels, operators, segments
from halfcheck.replay.fp8 import WithoutFp8
from halfcheck.replay.noise import Rounding
from halfcheck.replay.segments import SavedTensors, Segment
from halfcheck.replay.tensor_cores import TensorCores
from halfcheck.replay.weights import Recipe, ReplayWeights, Save
from halfcheck.spec.precision import FP8, HALF
from halfcheck.tape.tape import Constant, Operator, Tape, Value, flat, mapped

# Attention masks are filled with the lowest number of their dtype. This takes its place: like that number it
# swallows whatever is added to it, and no rounding can push it to infinity.
MASKED = -(2.0**100)
LOWEST = {torch.finfo(dtype).min for dtype in (*HALF, torch.float32)}
ValueHook = Callable[[Operator, Value, torch.Tensor], None]
CallHook = Callable[[Operator, list[Any], dict[str, Any]], None]


class Replay:
    """One run of a tape, in which `weights` take the place of the taped ones."""

    def __init__(
        self,
        tape: Tape,
        weights: ReplayWeights,
        noise: Rounding | None = None,
        watch: ValueHook | None = None,
        before_call: CallHook | None = None,
    ) -> None:
        self._before_call = before_call
        self._tape, self._weights, self._noise, self._watch = tape, weights, noise, watch
        self._tensors: dict[Value, torch.Tensor] = {}
        self._uses = tape.uses.copy()
        self._stored = set(tape.weights)  # weights, and what only rearranges them
        self._grids: dict[Value, float] = {}
        self._kernel_grid = noise.stretch() if noise else None
        self._tensor_cores = TensorCores(tape, noise)
        self._without_fp8 = _fp8_context(tape, noise)
        with torch.enable_grad(), self._without_fp8:
            for value, tensor in tape.data.items():
                self._keep(value, self._constant(tensor))
            *earlier, last = segments.split(tape)
            for segment in earlier:
                self._run_and_drop(segment)
            fragile = segments.overwritten_later(tape) if tape.is_joint else ()
            for operator in last.operators:
                self._run(operator, _save_a_copy if operator in fragile else None)
            self.loss = self._tensor(tape.loss)

    def backward(self, factor: float) -> None:
        """Hand each weight's gradient of the loss, times this factor, to the sink of the weights."""
        if self.loss.requires_grad:
            with self._without_fp8, self._tensor_cores.backward():
                self.loss.backward(torch.full_like(self.loss, factor))

    def buffers(self) -> dict[str, torch.Tensor]:
        found = {name: self._tensor(x) if isinstance(x, Value) else x for name, x in self._tape.buffers.items()}
        return {name: x.detach().float() if x.dtype in HALF else x.detach() for name, x in found.items()}

    def _run_and_drop(self, segment: Segment) -> None:
        """Run a segment, and keep only what it takes to run it again."""
        inputs = {
            value: (self._weights.recipe_for(x.detach().clone() if value in segment.fragile else x), x.requires_grad)
            for value, x in self._tensors.items()
        }
        saved = SavedTensors(partial(self._fork()._run_again, segment, inputs, self._tensor_cores))
        for operator in segment.operators:
            saved.begin_operator()
            self._run(operator, saved.add)
        saved.drop()

    def _fork(self) -> "Replay":
        """Return a replay without tensors that is as far as this one, and will make the same rounding errors."""
        fork = copy.copy(self)
        fork._tensors, fork._uses, fork._noise = {}, self._uses.copy(), copy.deepcopy(self._noise)
        fork._watch = fork._before_call = None
        fork._tensor_cores = TensorCores(self._tape, fork._noise)
        fork._without_fp8 = _fp8_context(self._tape, fork._noise)
        return fork

    def _run_again(
        self, segment: Segment, inputs: dict[Value, tuple[Recipe, bool]], outer: TensorCores
    ) -> Iterator[list[Recipe]]:
        """Run a segment within the backward pass of another replay, and yield what each operator saves."""
        recipes: list[Recipe] = []

        def save(_: torch.Tensor, recipe: Recipe) -> Recipe:
            recipes.append(recipe)
            return recipe

        with torch.enable_grad(), outer.suspended(), self._without_fp8:
            for value, (recipe, needs_gradient) in inputs.items():
                tensor = recipe().detach().requires_grad_(needs_gradient)
                self._tensors[value] = tensor.clone() if value in segment.fragile else tensor  # a leaf is read-only
            for operator in segment.operators:
                self._run(operator, save)
                yield recipes
                recipes = []

    def _run(self, operator: Operator, save: Save | None = None) -> None:
        traits = operators.traits_of(operator.function)
        wanted = self._noise and (traits.accumulates or (traits.rounds_inside and self._noise.real_kernels))
        real = wanted and operator.outputs[0] and operator.outputs[0].dtype in HALF
        if real:  # the kernel does its own rounding
            traits = operators.Traits(rounds=False, rounds_gradient=False, packed=traits.packed)
        decode = partial(self._argument, operator, traits)
        args = mapped(decode, operator.args)
        kwargs = dict(zip(operator.kwargs, mapped(decode, operator.kwargs.values()), strict=True))
        for position in traits.packed:
            args[position] = _as_stored(operator.args[position], args[position])
        unchanged = args[0].detach().clone() if self._noise and traits.adds and torch.is_tensor(args[0]) else None
        if self._before_call:
            self._before_call(operator, args, kwargs)
        if operator.written:
            for tensor in filter(torch.is_tensor, flat(args[:1])):
                self._weights.note_write(tensor)
        with (
            torch.set_grad_enabled(operator.differentiable),
            self._weights.saving(save),
            self._tensor_cores.forward(operator),
        ):
            run = kernels.run_as_taped if real else kernels.run
            result = run(operator, args, kwargs, self._kernel_grid, self._tape)
        stored = not (real or traits.rounds) and bool(operator.inputs) and self._stored.issuperset(operator.inputs)
        for value, tensor in zip(operator.outputs, flat([result]), strict=False):
            if value is None:
                continue
            if tensor.dtype in HALF:  # a custom function cast it
                tensor = tensor.float()
            narrowed = value.dtype in HALF and any(each.dtype != value.dtype for each in operator.inputs)
            if stored:
                self._stored.add(value)
                if narrowed and not operator.written:
                    # This error is no noise: updates too small to change a half weight all point the same way.
                    tensor.data.copy_(tensor.data.to(value.dtype))
                if operator.function is torch_internals.TO_COPY and tensor.dtype == args[0].dtype:
                    self._weights.note_cast(args[0], tensor, value.dtype)
            elif self._noise and (traits.rounds or (narrowed and not real)):
                if self._weights.holds(tensor):  # a custom function has handed on a weight, perhaps the script's own
                    tensor = tensor.clone()
                self._round(tensor.data, _dtype(operator, value), traits, unchanged)
            if self._watch:
                self._watch(operator, value, tensor)
            self._keep(value, tensor)

    def _tensor(self, value: Value) -> torch.Tensor:
        if value not in self._tensors:  # the first use of a weight
            self._keep(value, self._weights.use(self._tape.weights[value]))
        return self._tensors[value]

    def _keep(self, value: Value, tensor: torch.Tensor) -> None:
        if self._uses[value]:
            self._tensors[value] = tensor
        if tensor.requires_grad:
            for hook in self._tape.hooks.get(value, ()):
                tensor.register_hook(hook)

    def _round(
        self, x: torch.Tensor, dtype: torch.dtype, traits: operators.Traits, before: torch.Tensor | None
    ) -> None:
        if self._noise and dtype in self._noise.dtypes and x.dtype == torch.float32 and not x.is_sparse:
            rounded = self._noise.round(x, dtype, 1.0 if traits.saturates else None)
            x.copy_(rounded if before is None else rounded.where(x != before, x))

    def _argument(self, operator: Operator, traits: operators.Traits, x: Any) -> Any:
        if isinstance(x, Value):
            return self._read(operator, traits, x)
        if isinstance(x, torch.Tensor):
            return self._constant(x)
        if isinstance(x, Constant):
            return self._weights.made_by(partial(x.load, _exactly))
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALF else x
        return MASKED if isinstance(x, float) and x in LOWEST else x

    def _constant(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or x.is_sparse:
            return x
        if x.dtype in FP8:  # its lowest number is an ordinary one, and masks nothing
            return x.float()
        wide = _widened(x).masked_fill(x == torch.finfo(x.dtype).min, MASKED)
        return self._noise.round(wide, x.dtype) if self._noise and x.dtype in self._noise.dtypes else wide

    def _read(self, operator: Operator, traits: operators.Traits, value: Value) -> torch.Tensor:
        """Return an operator's input, set up so that the gradient which flows back into it is rounded."""
        tensor = self._tensor(value)
        self._uses[value] -= 1
        if not self._uses[value]:
            del self._tensors[value]
        noise, dtype = self._noise, _dtype(operator, value)
        if not noise or dtype not in noise.dtypes or not operator.differentiable:
            return tensor
        if dtype != value.dtype and not operator.written and tensor.dtype == torch.float32:
            tensor = tensor.clone()  # a custom function that narrows its input
            self._round(tensor.data, dtype, traits, None)
        # The gradients of scalars shift all elements alike, and have their own term in the budget.
        if not tensor.requires_grad or not tensor.dim():
            return tensor
        if self._uses[value] and dtype == value.dtype:  # the gradients from later uses are added up in this dtype
            grid = self._grids.setdefault(value, noise.stretch())
            self._tensors[value] = self._with_rounded_gradient(tensor, dtype, grid)
        widened = any(each and each.dtype != value.dtype for each in operator.outputs)
        if widened or (traits.rounds_gradient and not (traits.adds and value is operator.args[0])):
            return self._with_rounded_gradient(tensor, dtype, None)
        return tensor

    def _with_rounded_gradient(self, x: torch.Tensor, dtype: torch.dtype, grid: float | None) -> torch.Tensor:
        noise, alias = self._noise, x.view_as(x)
        assert noise
        alias.register_hook(lambda g: None if g is None or g.is_sparse else noise.round(g, dtype, grid))
        return alias


def _save_a_copy(tensor: torch.Tensor, _: Recipe) -> Recipe:
    return tensor.detach().clone().detach


def _fp8_context(tape: Tape, noise: Rounding | None) -> AbstractContextManager[Any]:
    return WithoutFp8(noise if tape.rounds_fp8 else None) if tape.fp8 else nullcontext()


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in HALF else x


def _as_stored(taped: Any, replayed: Any) -> Any:
    """Return a constant bit for bit as it was taped, and any other argument as the replay has it."""
    if isinstance(taped, Constant):
        return taped.load()
    return taped if torch.is_tensor(taped) else replayed


def _exactly(x: torch.Tensor) -> torch.Tensor:
    if x.dtype in FP8 or not x.is_floating_point():
        return x.float() if x.dtype in FP8 else x
    wide, lowest = _widened(x), torch.finfo(x.dtype).min
    return wide.masked_fill(x == lowest, MASKED) if wide.amin() == lowest else wide


def _dtype(operator: Operator, value: Value) -> torch.dtype:
    """Return the dtype in which an operator handles one of its inputs or results."""
    return value.dtype if value.dtype in HALF else getattr(operator.function, "half", None) or value.dtype
