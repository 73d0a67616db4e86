"""Runs a case's workload in plain PyTorch under the declared policy, to tape it. No stack has a part in this."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from halfcheck.errors import NoReference
from halfcheck.processes.host import rank_threads
from halfcheck.replay.interface import Tensors
from halfcheck.replay.kernels import thread_count
from halfcheck.replay.step import Tapes
from halfcheck.replay.totals import Totals
from halfcheck.spec.case import Case
from halfcheck.spec.precision import HALF
from halfcheck.suite.catalog import workloads
from halfcheck.suite.reading.model import Inputs
from halfcheck.tape import functions
from halfcheck.tape.model_recorder import ModelRecorder
from halfcheck.tape.tape import Tape
from halfcheck.tensors.store import TensorStore
from halfcheck.tensors.values import floats
from halfcheck.torch_internals import direct_buffers, dynamo_is_imported, tree_leaves, tree_map_only

Attributes = list[dict[str, Any]]  # of each module
PLAIN_STATE = (int, float, torch.Tensor, type(None))
_reusable: dict[tuple[Any, ...], Tape] = {}  # most built-in models run the same operators on every batch
functions.look_up_apply_at_each_call()


class PlainRun:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        task, self.data = workloads.build(case)
        self.task = task.to(device)
        self.model = task.model
        stored = (weight.dtype for weight in self.model.parameters() if weight.dtype in HALF)
        self._half = case.dtype if case.dtype in HALF else next(stored, None)
        self._autocast = case.dtype in HALF and case.policy.weights == "fp32"
        self._weights = dict(self.model.named_parameters())
        self._modules = list(self.model.modules())
        self.fp8_layers = case.policy.fp8_layers(self.model)
        self._first = self._attributes()
        self._later: dict[int, list[Attributes]] = {}

    def tape(self, inputs: Inputs) -> Tapes:
        """Tape every micro-batch of every rank in one step."""
        try:
            return self._tape(inputs)
        except Exception as error:
            if self._autocast or self._half is None:
                raise NoReference(f"in plain PyTorch it raised {type(error).__name__}: {error}") from error
        # A model that mixes dtypes needs casts between its layers. Policies do not say where a stack puts those.
        self._autocast = True
        if self.case.policy.weights == "half":
            for module in self.model.modules():
                module.register_forward_pre_hook(_cast_to_its_weights)
        return self.tape(inputs)

    def fp32_step(self, inputs: Inputs) -> tuple[float, TensorStore]:
        """Return the loss and the gradient of one step by plain autograd, with no tape and no casts."""
        loss = 0.0
        ranks = self.case.ranks
        totals = Totals()

        def take(name: str, weight: torch.Tensor) -> None:
            if weight.grad is not None:
                # As in a stack, the mean over ranks comes last. That matters to a backward pass that clamps.
                totals.add(name, weight.grad.to_dense() / ranks)
            weight.grad = None

        for _, batches in self._ranks(inputs):
            with ExitStack() as hooks:
                for name, weight in self._weights.items():
                    if weight.requires_grad:
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(take, name)))
                for batch in batches:
                    with _eagerly():
                        share = self.task(batch) / self.case.scenario.accumulation
                    share.backward()
                    loss += share.item() / ranks
        return loss, totals.over()

    def _tape(self, inputs: Inputs) -> Tapes:
        with thread_count(rank_threads()), _eagerly():
            return [[self._tape_of(batch, rank) for batch in batches] for rank, batches in self._ranks(inputs)]

    def _tape_of(self, batch: Any, rank: int) -> Tape:
        case = self.case
        if case.policy.weights == "half" and case.dtype in HALF:
            batch = _cast(batch, case.dtype)
        if not workloads.is_built_in(case.scenario):  # its operators may depend on anything at all
            return self._record(batch, rank, [])
        data = floats(batch["data"])
        dtypes = (x.dtype for x in (*self._weights.values(), *data))
        key = (
            case.scenario.workload,
            "side_loss" in case.scenario.needs,
            case.scenario.accumulation,
            case.ranks,
            case.dtype,
            self._autocast,
            self.fp8_layers,
            batch["gain"],
            *dtypes,
            *(x for x in tree_leaves(batch["data"]) if not torch.is_tensor(x)),
        )
        if key in _reusable:
            return _reusable[key].with_data(data)
        tape = self._record(batch, rank, data)
        if data and tape.holds_for_any_data:
            _reusable[key] = tape
        return tape

    def _record(self, batch: Any, rank: int, data: list[torch.Tensor]) -> Tape:
        recorder = ModelRecorder(self.model, data, self.fp8_layers)
        before = self._buffers() if rank == 0 else {}
        with torch.autocast(self.device.type, self._half, self._autocast), recorder.recording():
            loss = self.task(batch)
        tape = recorder.finish(loss)
        changed = (not torch.equal(x, before.get(name, x)) for name, x in self.model.named_buffers())
        if before and loss.requires_grad and any(changed):
            # Checkpointing runs layers again in the backward pass, and each run moves their running statistics.
            with recorder.recording():
                loss.backward()
            self.model.zero_grad()
            tape = recorder.with_buffers(tape)
        return tape

    def _buffers(self) -> Tensors:
        return {name: value.clone() for name, value in self.model.named_buffers()}

    def _ranks(self, inputs: Inputs) -> Iterator[tuple[int, list[Any]]]:
        """Make the one model stand in for each rank in turn, and yield that rank's micro-batches."""
        for name, weight in self._weights.items():
            weight.data = inputs.weights[name].to(self.device)
        afterwards = []
        for rank, attributes in enumerate(self._later.get(inputs.step, [self._first] * self.case.ranks)):
            for module, own in zip(self._modules, attributes, strict=True):
                vars(module).update({key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in own.items()})
            for name, value in inputs.buffers.items():
                owner, _, key = name.rpartition(".")
                direct_buffers(self.model.get_submodule(owner))[key] = value.to(self.device, copy=True)
            batches = self.data(inputs.step, rank)
            yield rank, tree_map_only(torch.Tensor, lambda x: x.to(self.device, copy=True), batches)
            afterwards.append(self._attributes())
        self._later.setdefault(inputs.step + 1, afterwards)
        self._later.pop(inputs.step - 1, None)

    def _attributes(self) -> Attributes:
        """Return the state that layers keep outside their weights and buffers, such as a count of calls."""
        return [
            {
                key: value.detach().clone() if isinstance(value, torch.Tensor) else value
                for key, value in vars(module).items()
                if isinstance(value, PLAIN_STATE)
            }
            for module in self._modules
        ]


def _eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs eagerly. Nothing can be compiled before Dynamo is imported."""
    return torch.compiler.set_stance("force_eager") if dynamo_is_imported() else nullcontext()


def _cast_to_its_weights(module: nn.Module, args: tuple[Any, ...]) -> Any:
    dtype = next((weight.dtype for weight in module.parameters(recurse=False) if weight.dtype in HALF), None)
    return _cast(args, dtype) if dtype else args


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
