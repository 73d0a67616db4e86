"""Tapes a script as it runs, without knowing its models: a tape starts from any tensor that needs a gradient."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.record.fp8_casts import Fp8Casts
from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers, distributed, sites, summaries
from halfcheck.script.probe.constants import Constants
from halfcheck.script.probe.dataflow import Dataflow, is_plain
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.inputs import InputWatcher
from halfcheck.script.probe.leaves import LeafKeeper, values_ahead
from halfcheck.script.probe.parallel.taping import ExchangeTaper
from halfcheck.script.probe.provenance import Leaf, Provenance
from halfcheck.script.probe.provenance_writer import ProvenanceWriter
from halfcheck.script.probe.rounding_watch import RoundingWatch
from halfcheck.script.probe.scopes import Scope, ScopedRecorder
from halfcheck.spec.precision import HALF, name_of
from halfcheck.tape.recorder import arguments_at, aten, is_float
from halfcheck.tape.schemas import UNMARKED_WRITES, name_of_operator, schema_of
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed, new_value
from halfcheck.tensors import room, store, tf32
from halfcheck.tensors.store import LazyTensor

MOST_LOOKUPS = 16
LEAST_TO_PRUNE = 2**12  # operators


class ScriptRecorder(ScopedRecorder):
    """A dispatch mode that stays on from the first optimizer to the end of the script.

    It keeps one list of operators for the whole process. `tape_of` takes those behind one loss from the list, and
    `prune` drops those on which no live tensor depends.
    """

    supports_higher_order_operators = True

    def __init__(self, frameworks: Frameworks, setup: Setup, give_up: Callable[[str], None]) -> None:
        """`give_up` ends the run without a verdict, for the reason that it is given."""
        super().__init__()
        self.dataflow = Dataflow()
        self.fp8_casts = Fp8Casts(callers.source_line)
        self._give_up = give_up
        self.is_started = False
        self.provenance = Provenance()
        self.leaves = LeafKeeper(frameworks)
        self.steps = 0
        """The number of steps that all optimizers together have taken."""
        self.tokens: deque[torch.Tensor] = deque(maxlen=MOST_LOOKUPS)
        """The indices of the latest lookups in embeddings."""
        self.on_read: Callable[[Value, torch.Tensor], None] | None = None
        """Is told of each taped tensor that an operator is about to read."""
        self.inputs: InputWatcher | None = None
        """It is there if the run is to have a fingerprint."""
        self.rounding = RoundingWatch(lambda tensor: self._memory(tensor) in self._leaf_storages)
        self.exchanges = ExchangeTaper(self)
        self._is_entered = False
        self._setup = setup
        self._constants = Constants(frameworks.is_transient)
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self._storage_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count(1)
        self._leaf_storages: set[int] = set()
        self._weight_storages: set[int] = set()
        self._from_earlier_steps: set[Value] = set()
        self._writer = ProvenanceWriter(self, self.provenance, self.dataflow)
        self._rounded_buffers: dict[int, str] = {}  # names, by the number of the storage
        self._prune_at = LEAST_TO_PRUNE
        self._tf32: frozenset[str] = frozenset()  # the kinds of operator that a GPU has been allowed to run in TF32

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would compile nothing under this mode

    def is_taping(self, inputs: Sequence[Any]) -> bool:
        """Tell whether an operator that read these inputs now would go on the tape."""
        is_on = self.is_started and not self._paused and (torch.is_grad_enabled() or self.scope.in_custom_function)
        return is_on and any(torch.is_tensor(x) and (x.requires_grad or self.is_taped(x)) for x in inputs)

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            self.inputs = InputWatcher(self.is_taped) if summaries.are_wanted() else None
            self.enter_early()
            if self.rounding.lineages:
                self.rounding.lineages.is_in_setup = False
            torch_internals.set_torchscript_optimization(False)  # fused graphs would hide their operators

    def enter_early(self) -> None:
        """Begin to see operators. Until `start`, they only get lineages, as a model's tables do when it is made."""
        if not self._is_entered:
            self._is_entered = True
            self.__enter__()

    def convert_module(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wrap a method such as `Module.half`, to see what it rounds a model's buffers from."""
        if not self.rounding.lineages:
            return original(*args, **kwargs)
        with self.rounding.lineages.converting(), nullcontext() if self._is_entered else self:
            return original(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch_internals.disable_subclasses():
                is_cast = self.fp8_casts.is_of_interest(func, args, kwargs or {}) and is_plain(args[0])
                before = args[0].detach().clone() if is_cast else None
                result = self._dispatch(func, types, args, kwargs or {})
                if before is not None:
                    self.fp8_casts.note(func, before, args[0], result)
        except NoReference as error:  # such as a full temporary folder, which the script must not get to handle
            self._give_up(str(error))
            raise
        except RuntimeError as error:
            if room.is_out_of_memory(error) and (held := self.leaves.copied_bytes / room.GIB):
                self._give_up(f"memory ran out while halfcheck held {held:.2g} GiB of weights, {room.NO_FAULT}")
            raise
        if self.scope.on_operator and result is not NotImplemented:
            self.scope.on_operator(func, [x for x in flat(args) if isinstance(x, torch.Tensor)], result)
        return result

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch_internals.is_inferring_shapes():
            return func(*args, **kwargs)
        if self._constants.has_borrowed or self.leaves.has_borrowed:
            self._before_writing(func, args, kwargs)
        if func.namespace in torch_internals.COLLECTIVE_NAMESPACES:
            return self._collective(func, args, kwargs)
        if self._paused or func.namespace == "higher_order":
            return func(*args, **kwargs)
        tensors = [x for x in flat((*args, *kwargs.values())) if isinstance(x, torch.Tensor)]
        schema = schema_of(func)
        if schema.reads_values:
            self.dataflow.note_access(func, tensors, self._targets(func, args, kwargs))
        if not all(map(is_plain, tensors)):
            return NotImplemented if self._unwraps(func, args, tensors) else func(*args, **kwargs)
        if schema.reads_values and self.exchanges.is_backends(func, tensors):
            return func(*args, **kwargs)
        if not self.is_started:
            return self.rounding.run(func, args, kwargs, tensors)
        if func is aten.embedding.default and args[1].dim() == 2 and torch.is_grad_enabled():
            self.tokens.append(args[1].clone())  # a frozen embedding is not on the tape
        if len(self.operators) > self._prune_at and self._replaced is None and self.scope == Scope():
            self._drop_unneeded()  # an evaluation with autograd on would make the tape grow without end
        count = len(self.operators)
        cast = kwargs.get("dtype") if func is torch_internals.TO_COPY else None
        should_tape = self._should_tape(func, args, kwargs)
        if should_tape:
            for tensor in tensors:
                self.track_input(tensor, cast)
                if self.on_read and schema.reads_values and id(tensor) in self.values:
                    self.on_read(self.values[id(tensor)], tensor)
            if tensors and tensors[0].is_cuda:
                self._tf32 |= tf32.allowed_on_gpus()
        if should_tape and any(map(self.is_taped, tensors)):
            result = super().__torch_dispatch__(func, types, args, kwargs)
        else:
            result = self.rounding.run(func, args, kwargs, tensors)
        if len(self.operators) > count and self.operators[-1].function is func:
            self._writer.note(self.operators[-1], args, result)
            if name_of_operator(func) in ("argmax", "argmin"):
                self.dataflow.note_results(func, args, tensors, [result], reads_tape=True)
        elif schema.reads_values:
            reads_tape = any(tensor.requires_grad or id(tensor) in self.values for tensor in tensors)
            self.dataflow.note_results(func, args, tensors, list(flat([result])), reads_tape)
            if cast and not reads_tape:
                self._constants.note_cast(args[0], result)
        if self.inputs:
            self.inputs.note(func, args, result, torch.is_grad_enabled() or self.scope.in_custom_function)
        if self._rounded_buffers and getattr(result, "dtype", None) == torch.float32:
            self._note_rounded_inputs(tensors)
        return result

    def _collective(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._paused and any(map(torch_internals.is_pending, flat(args))):
            return NotImplemented
        if self.scope.in_backward:
            self._note_reduction_dtypes(args)
        elif "allgather" in name_of_operator(func) and any(id(x) in self.values for x in flat(args[1:2])):
            self.dataflow.mark_gathered(flat(flat(args[:1])))
        return self.exchanges.run(func, args, kwargs, is_paused=self._paused or not self.is_started)

    def _unwraps(self, func: Any, args: Any, tensors: list[torch.Tensor]) -> bool:
        """Tell whether to leave a call to its tensors' class, whose local operators and collectives then come here."""
        wrappers = [x for x in tensors if torch_internals.is_dtensor(x) or torch_internals.is_pending(x)]
        inner = [torch_internals.unwrapped(x) for x in tensors]
        if not (self.is_started and wrappers and all(map(is_plain, inner))):
            return False
        is_recorded = torch.is_grad_enabled() or self.scope.in_custom_function
        for wrapper in wrappers if is_recorded and func is not aten.detach.default else ():
            self.track_input(wrapper)
        if self.inputs and is_recorded:
            self.inputs.note_whole(func, args)
        return is_recorded or any(self.is_taped(x) and not self.is_weight(x) for x in inner)

    def track_input(self, tensor: torch.Tensor, cast: torch.dtype | None = None) -> None:
        """Bring the tape up to date on a tensor that an operator is about to read, or only to cast to a dtype."""
        own = torch_internals.unwrapped(tensor)
        if tensor.requires_grad:
            self.exchanges.land(own)
        value = self.values.get(id(own))
        leaf = self.provenance.leaves.get(value) if value else None
        if leaf and leaf.tensor is not tensor and own is tensor:
            leaf.contents.note_read(cast)  # the local part of a DTensor, which has been tracked as a whole
        elif not tensor.requires_grad:
            if leaf:  # it has been frozen since
                del self.values[id(own)]
        elif value and not leaf and not _is_true_leaf(tensor):
            return  # a result that is on the tape
        elif tensor.is_leaf:
            if not (leaf and leaf.contents.is_still_in(own)):
                leaf = self._add_leaf(tensor)
            if own is tensor:
                leaf.contents.note_read(cast)
        elif not self.is_taped(own):
            contents = own.detach().clone()
            value = self.new_value(own)
            self._append_constant(contents, value)
            self.provenance.untaped[value] = f"{type(tensor.grad_fn).__name__} at {callers.source_line()}"

    def add_alias(self, source: torch.Tensor, alias: torch.Tensor) -> None:
        """Tape a new tensor that shares its values and its gradient with another, and that no operator has returned."""
        if self._paused or not (is_plain(source) and is_float(source)):
            return
        if alias.requires_grad:
            self.track_input(source)
        if self.is_taped(source):
            call = self.call(aten.alias.default, (source,), {})
            call.differentiable = alias.requires_grad or self.recomputing
            self.append(call, alias)

    def value_of(self, tensor: torch.Tensor) -> Value:
        self.track_input(tensor)
        return self._encode(torch_internals.unwrapped(tensor))

    def value_or_constant(self, tensor: torch.Tensor, past_detach: bool) -> Value:
        """Return a value for any tensor. With `past_detach`, a detached one has the value that it was detached from."""
        value = self.value_of(tensor)
        if not isinstance(value, Value):
            self._append_constant(value, value := new_value(tensor.dtype, tensor.shape))
        return self._detached_from.get(value, value) if past_detach else value

    def writable(self, tensor: torch.Tensor, past_detach: bool) -> Value:
        value = self._writable(tensor)
        return self._detached_from.get(value, value) if past_detach else value

    def assign(self, tensor: torch.Tensor, value: Value) -> None:
        self._append_view(aten.alias.default, value, tensor)

    def replace_memory(self, tensor: torch.Tensor, value: Value) -> bool:
        """If a tensor fills its memory, give it this flat value in place of all history, and return True."""
        storage = tensor.untyped_storage()
        if not (tensor.is_contiguous() and storage.nbytes() == tensor.nbytes):
            return False
        if earlier := self._storage_numbers.get(storage):
            for key in [key for key, each in self.values.items() if each.memory == earlier]:
                del self.values[key]
        self._storage_numbers[storage] = value.memory
        self.overwritten[value.memory] = value
        self._append_view(aten.view.default, value, tensor, list(tensor.shape))
        return True

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor lies in the memory of a parameter."""
        if isinstance(torch_internals.base_of(tensor), torch.nn.Parameter):
            return True
        return tensor.layout == torch.strided and self._memory(tensor) in self._weight_storages

    def copy_of(self, tensor: torch.Tensor) -> LazyTensor:
        return self._keep(tensor)

    def results_of_body(self, results: list[Any]) -> list[Value | None] | None:
        if distributed.world_size() == 1:
            return None
        tensors = [x if is_float(x) and is_plain(x) else None for x in results]
        for tensor in (x for x in tensors if x is not None):
            self.exchanges.land(tensor)
        return [self._encode(x) if x is not None and self.is_taped(x) else None for x in tensors]

    def append(self, operator: Operator, result: Any, drawn: bool = False) -> None:
        super().append(operator, result, drawn)
        if getattr(operator.function, "communicates", False):  # another rank's loss may need it, if ours does not
            self.exchanges.log.keep(list(filter(None, operator.outputs)))

    def _append_view(self, function: Any, source: Value, tensor: torch.Tensor, *args: Any) -> None:
        view = Operator(function, (source, *args), {}, [source], [self.new_value(tensor)], differentiable=True)
        self.operators.append(view)

    def tape_of(self, loss: Value) -> Tape:
        """Return the operators that lead to a loss. The tape numbers its leaves, since they have no names yet."""
        operators = needed(self.operators, [loss])
        values = dict.fromkeys([*flat(operator.inputs for operator in operators), loss])
        leaves = (self.provenance.leaves[value] for value in values if value in self.provenance.leaves)
        if any(leaf.tensor.is_cuda for leaf in leaves):  # the backward pass follows the settings of its own time
            self._tf32 |= tf32.allowed_on_gpus()
        return Tape(
            operators=operators,
            weights={value: str(number) for number, value in enumerate(values) if value in self.provenance.leaves},
            data={},
            loss=loss,
            hooks={value: list(self._hooks[value]) for value in values if value in self._hooks},
            buffers={},
            layers={},
            fingerprint=0,
            chooses=False,
            reentrant=False,
            # Compiled code rounds otherwise, and so may have met a kink on its other side.
            confirmed=not any(graph.error for graph in self.provenance.graphs_of(operators)),
            tf32=self._tf32,
            fp8=self.fp8_casts.dtypes,  # not a copy, since the backward pass may add to it
        )

    def watch_rounded_buffer(self, name: str, buffer: torch.Tensor) -> None:
        """Report this buffer, which a framework has rounded to half precision, if an fp32 operator reads it."""
        self._rounded_buffers[self._memory(buffer)] = name

    def end_step(self, pending: Iterable[Leaf]) -> None:
        """Forget the history of each tensor that goes into the next step without a gradient, as an RNN's state does.

        `pending` has the leaves of the passes that a later step may have to replay.
        """
        self.steps += 1
        self.exchanges.log.collect(self.operators, self.provenance)
        self.exchanges.log = self.exchanges.log.next()
        for key, reference in list(self._tensors.items()):
            tensor = reference()
            if tensor is not None and not tensor.requires_grad:
                self.values.pop(key, None)
        self._from_earlier_steps = {*self.values.values(), *self.overwritten.values()}
        self.prune()
        results = self._from_earlier_steps - self.provenance.leaves.keys()
        ahead = values_ahead(self.operators, results, self.provenance.spent)
        self.leaves.release_all_but({*pending, *(leaf for at, leaf in self.provenance.leaves.items() if at in ahead)})

    def prune(self) -> None:
        """Drop the operators on which no tensor of the script depends any more, at the end of a pass or a step."""
        self._writer.end_pass()
        self._drop_unneeded()

    def _drop_unneeded(self) -> None:
        self.exchanges.log.collect(self.operators, self.provenance)
        storages = set(self._storage_numbers.values())
        self._constants.file = store.TensorFile()  # the last file is deleted with its tapes
        self.overwritten = {storage: value for storage, value in self.overwritten.items() if storage in storages}
        alive = {*self.values.values(), *self.overwritten.values(), *self._writer.item_sources.values()}
        alive |= {self._detached_from[value] for value in alive if value in self._detached_from}
        self.operators = needed(self.operators, alive)
        alive.update(flat(operator.inputs for operator in self.operators))
        self._hooks = defaultdict(list, {value: hooks for value, hooks in self._hooks.items() if value in alive})
        self._detached_from = {value: source for value, source in self._detached_from.items() if value in alive}
        self.provenance.keep_only(alive, set(self.operators))
        self._prune_at = LEAST_TO_PRUNE + 2 * len(self.operators)

    def _before_writing(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func.namespace in torch_internals.COLLECTIVE_NAMESPACES:  # their schemas do not say what they write
            targets = flat(flat(args[:1]))
        elif func.namespace == "aten" and schema_of(func).written:
            targets = self._targets(func, args, kwargs)
        else:
            return
        tensors = [x for x in targets if torch.is_tensor(x) and is_plain(x) and x.layout == torch.strided]
        self._constants.before_writing(tensors)
        self.leaves.before_writing(tensors)

    def _should_tape(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        targets = [x for x in self._targets(func, args, kwargs) if is_float(x)]
        # After `weight.data = other`, a leaf lies in memory that no operator has read yet.
        is_leaf = any(self.values.get(id(x)) in self.provenance.leaves for x in targets)
        if is_leaf or any(self._memory(x) in self._leaf_storages for x in targets):
            return False  # an update of a weight; `track_input` sees the new value when it is next read
        if func is aten.detach.default and not self.scope.in_framework_function:
            # A detached result is taped, to find the weights that it cuts off. Detaching a weight, or state that is
            # carried over from an earlier step, is how a script makes a constant on purpose.
            value = self.values.get(id(args[0]))
            is_fresh_result = value not in self._from_earlier_steps and value not in self.provenance.leaves
            return is_fresh_result and self.is_taped(args[0])
        return torch.is_grad_enabled() or self.scope.in_custom_function or any(map(self.is_taped, targets))

    def _add_leaf(self, tensor: torch.Tensor) -> Leaf:
        if tensor.is_cuda:  # it may still be on its way from other ranks, on another stream
            torch.cuda.synchronize(tensor.device)
        own = torch_internals.unwrapped(tensor)
        earlier = self._encode(own) if self.is_taped(own) else None
        value = self.new_value(own)
        if earlier not in self.provenance.leaves:  # a result has become a leaf, as by `detach().requires_grad_()`
            self._writer.note_graph_break(earlier, value)
            self.exchanges.note_leaf(value, earlier)
        if isinstance(tensor, torch.nn.Parameter):
            self._weight_storages.add(value.memory)
        self.provenance.leaves[value] = self.leaves.keep(tensor, self.steps, self._constants.file)
        self._leaf_storages.add(value.memory)
        self.rounding.averages.shapes.add(tensor.shape)
        return self.provenance.leaves[value]

    def _note_reduction_dtypes(self, args: Any) -> None:
        for argument in flat(args):
            if isinstance(argument, torch.Tensor) and argument.dtype in HALF:
                self._setup.reduced_in.add(name_of(argument.dtype))

    def _note_rounded_inputs(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if name := self._rounded_buffers.get(self._memory(tensor)):
                self._setup.rounded.add(name)

    # The base class keeps every tensor alive. These overrides let the script free its tensors as it normally would.

    def _hold(self, tensor: torch.Tensor) -> None:
        key = id(tensor)

        def forget(_: Any) -> None:
            self.values.pop(key, None)
            self._tensors.pop(key, None)

        if key not in self._tensors:
            self._tensors[key] = weakref.ref(tensor, forget)

    def _copy(self, tensor: torch.Tensor) -> Any:
        if not is_plain(tensor):
            return super()._copy(tensor)
        with room.needed_for("its tape"):
            constant = self._constants.keep(tensor) or tensor.detach().clone()
        if self.rounding.lineages:
            self.rounding.lineages.note_constant(tensor, constant)
        return constant

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Operator:
        operator = super().call(function, args, kwargs)
        if self.rounding.lineages:
            operator.site = sites.current()
        return operator

    def _keep(self, result: torch.Tensor) -> LazyTensor:
        return self._constants.file.copy(result) if is_plain(result) else super()._keep(result)

    def _memory(self, tensor: torch.Tensor) -> int:
        if tensor.layout != torch.strided:
            return next(self._counter)
        return self._storage_numbers.setdefault(tensor.untyped_storage(), next(self._counter))

    def _targets(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
        # Running statistics would tie each pass to all the earlier ones.
        written = ((position, name) for position, name in schema_of(func).written if name not in UNMARKED_WRITES)
        return arguments_at(written, args, kwargs)

    def is_taped(self, x: Any) -> bool:
        if id(x) in self.values:
            return True
        if not (self.overwritten and is_float(x)):
            return False
        whole = self.overwritten.get(self._memory(x))
        return whole is not None and (x.requires_grad or whole not in self._from_earlier_steps)


def _is_true_leaf(tensor: torch.Tensor) -> bool:
    """A view of a result that was made with autograd off calls itself a leaf too."""
    return tensor.is_leaf and not (torch_internals.is_view(tensor) and torch_internals.base_of(tensor).requires_grad)
