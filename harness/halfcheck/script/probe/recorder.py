"""Tapes a script as it runs, without knowing its models: a tape starts from any tensor that needs a gradient."""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.record.step import Setup
from halfcheck.script.framework import Piece
from halfcheck.script.probe import places
from halfcheck.script.probe.constants import Constants
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.spec.precision import HALF, name_of
from halfcheck.tape.recorder import Recorder, aten, is_float
from halfcheck.tape.schemas import UNMARKED_WRITES, schema_of
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed
from halfcheck.tensors import store
from halfcheck.tensors.values import same

COLLECTIVES = ("c10d", "_c10d_functional")
SCALER = "<scaler>"  # stands for the module of a factor that is a loss scale


@dataclass(eq=False)
class Leaf:
    """A tensor that needs a gradient, with the value that it had when an operator read it."""

    tensor: torch.Tensor
    value: store.LazyTensor
    pieces: list[Piece]
    steps_before: int


class ScriptRecorder(Recorder):
    supports_higher_order_operators = True

    def __init__(self, frameworks: Frameworks, setup: Setup) -> None:
        super().__init__()
        self.leaves: dict[Value, Leaf] = {}
        self.foreign: dict[Value, str] = {}
        """The values that have a history which was not taped, each with its last operator and its place."""
        self.origins: dict[Operator, str] = {}
        """The module that made each product or quotient, and the place of each detach."""
        self.cut_off: dict[Value, tuple[list[Leaf], str]] = {}
        """For a value that was made from another outside the graph, the leaves behind that one, and the place."""
        self._numbers_read: dict[float, Value] = {}
        self.rounded: dict[int, str] = {}
        self.steps = 0
        self.in_function = self.in_plumbing = self.in_backward = self.scaling = False
        self._pieces, self._setup = frameworks.pieces, setup
        self._constants = Constants(frameworks.is_transient)
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self._storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._leaf_memory: set[int] = set()
        self._old: set[Value] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._constants.borrowed and func.namespace == "aten" and schema_of(func).written:
            self._constants.before_writing(x for x in self._targets(func, args, kwargs) if is_float(x) and is_plain(x))
        if func.namespace in COLLECTIVES or (self._paused and not self.rounded) or func.namespace == "higher_order":
            if func.namespace in COLLECTIVES and self.in_backward:
                self._note_exchange(args)
            return func(*args, **kwargs)
        tensors = [x for x in flat((*args, *kwargs.values())) if isinstance(x, torch.Tensor)]
        if not all(map(is_plain, tensors)):
            return func(*args, **kwargs)
        if self._paused or not self._wants(func, args, kwargs):
            result = func(*args, **kwargs)
        else:
            for x in tensors:
                self.meet(x)
            count = len(self.operators)
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if len(self.operators) > count and self.operators[-1].function is func:
                self._note_origin(self.operators[-1], result)
        if self.rounded and not self._paused and getattr(result, "dtype", None) == torch.float32:
            self._setup.rounded.update(filter(None, (self.rounded.get(self._memory(x)) for x in tensors)))
        return result

    def meet(self, x: torch.Tensor) -> None:
        """Bring the tape up to date on a tensor that is about to be read."""
        value = self.values.get(id(x))
        leaf = self.leaves.get(value) if value else None
        if not x.requires_grad:
            if leaf:  # it has been frozen since
                del self.values[id(x)]
        elif value and not leaf and (x._is_view() or not x.is_leaf):
            return  # a view that was made with gradients off calls itself a leaf
        elif x.is_leaf:
            if not (leaf and same(leaf.value, x.detach())):
                self._add_leaf(x)
        elif not self._is_taped(x):
            constant, value = x.detach().clone(), self.new_value(x)
            self.operators.append(Operator(aten.clone.default, (constant,), {}, [], [value], True))
            self.foreign[value] = f"{type(x.grad_fn).__name__} at {places.place()}"

    def value_of(self, x: torch.Tensor) -> Value:
        self.meet(x)
        return self._encode(x)

    def tape(self, loss: Value) -> Tape:
        operators = needed(self.operators, [loss])
        values = dict.fromkeys([*(value for operator in operators for value in operator.inputs), loss])
        weights = {value: str(number) for number, value in enumerate(values) if value in self.leaves}
        hooks = {value: list(self._hooks[value]) for value in values if value in self._hooks}
        return Tape(operators, weights, {}, loss, hooks, {}, {}, 0, False, False)

    def note_rounded(self, name: str, buffer: torch.Tensor) -> None:
        self.rounded[self._memory(buffer)] = name

    def end_step(self) -> None:
        """What is carried into the next step without a gradient, as a recurrent state is, becomes a constant."""
        self.steps += 1
        self._constants.file = store.TensorFile()  # the last one goes with its tapes
        for key, reference in list(self._tensors.items()):
            if (tensor := reference()) is not None and not tensor.requires_grad:
                self.values.pop(key, None)
        self._old = {*self.values.values(), *self.overwritten.values()}
        self.prune()

    def prune(self) -> None:
        """Let go of the operators that no tensor of the script depends on any more."""
        memory = set(self._storages.values())
        self._numbers_read.clear()
        self.overwritten = {key: value for key, value in self.overwritten.items() if key in memory}
        alive = {*self.values.values(), *self.overwritten.values()}
        alive |= {self._detached_from[value] for value in alive if value in self._detached_from}
        self.operators = needed(self.operators, alive)
        alive.update(flat(operator.inputs for operator in self.operators))
        tables: list[dict[Value, Any]] = [self.leaves, self.foreign, self.cut_off, self._hooks, self._detached_from]
        for table in tables:
            for value in table.keys() - alive:
                del table[value]
        self.origins = {each: self.origins[each] for each in self.operators if each in self.origins}

    def _wants(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        targets = [x for x in self._targets(func, args, kwargs) if is_float(x)]
        if any(self._memory(x) in self._leaf_memory for x in targets):
            return False  # `meet` sees the new value when it is next read
        if func is aten.detach.default and not self.in_plumbing:
            value = self.values.get(id(args[0]))
            return value not in self._old and value not in self.leaves and self._is_taped(args[0])
        return torch.is_grad_enabled() or self.in_function or any(map(self._is_taped, targets))

    def _add_leaf(self, x: torch.Tensor) -> None:
        if x.is_cuda:  # it may still be on its way from other ranks, on another stream
            torch.cuda.synchronize(x.device)
        source, value = self.values.get(id(x)), self.new_value(x)
        self._note_cut(None if source in self.leaves else source, value)
        self.leaves[value] = Leaf(x, self._constants.file.copy(x), self._pieces(x), self.steps)
        self._leaf_memory.add(value.memory)

    def _note_origin(self, operator: Operator, result: Any) -> None:
        if operator.function is aten._local_scalar_dense.default and isinstance(result, float) and result % 1:
            self._numbers_read[result] = operator.inputs[0]
        elif operator.function.overloadpacket in (aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub):
            for source in (self._numbers_read.get(x) for x in operator.args if isinstance(x, float)):
                self._note_cut(source, self.values.get(id(result)))
        elif operator.function is aten.detach.default and self.in_plumbing:
            operator.function = aten.alias.default  # the framework's function hands the gradient on
        elif operator.function is aten.detach.default:
            self.origins[operator] = places.place()
        elif operator.function.overloadpacket in (aten.mul, aten.mul_, aten.div, aten.div_):
            self.origins[operator] = SCALER if self.scaling else places.caller()

    def _note_cut(self, source: Value | None, value: Value | None) -> None:
        if source and value:
            behind = flat(operator.inputs for operator in needed(self.operators, [source]))
            self.cut_off[value] = [self.leaves[each] for each in behind if each in self.leaves], places.place()

    def _note_exchange(self, args: Any) -> None:
        tensors = (x for x in flat(args) if isinstance(x, torch.Tensor))
        self._setup.reduced_in.update(name_of(x.dtype) for x in tensors if x.dtype in HALF)

    def _hold(self, tensor: torch.Tensor) -> None:
        def forget(_: Any, key: int = id(tensor)) -> None:
            self.values.pop(key, None)
            self._tensors.pop(key, None)

        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = weakref.ref(tensor, forget)

    def _copy(self, tensor: torch.Tensor) -> Any:
        large = tensor.layout == torch.strided and tensor.is_floating_point() and store.is_large(tensor.nbytes)
        return self._constants.keep(tensor) if large and is_plain(tensor) else super()._copy(tensor)

    def _memory(self, tensor: torch.Tensor) -> int:
        if tensor.layout != torch.strided:
            return next(self._numbers)
        return self._storages.setdefault(tensor.untyped_storage(), next(self._numbers))

    def _targets(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
        # Running statistics would tie each pass to all the earlier ones.
        written = (each for each in schema_of(func).written if each[1] not in UNMARKED_WRITES)
        return flat(args[at] if at < len(args) else kwargs.get(name) for at, name in written)

    def _is_taped(self, x: Any) -> bool:
        if id(x) in self.values:
            return True
        whole = self.overwritten.get(self._memory(x)) if self.overwritten and is_float(x) else None
        return whole is not None and (x.requires_grad or whole not in self._old)


def is_plain(x: torch.Tensor) -> bool:
    """Tell a tensor that can be taped from a subclass with operators of its own, and from one without memory."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or x.is_meta or x.is_nested:
        return False
    return x.layout != torch.strided or not x.numel() or x.untyped_storage().nbytes() > 0
