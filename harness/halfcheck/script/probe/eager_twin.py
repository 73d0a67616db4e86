"""Runs a graph that Dynamo has captured in plain PyTorch, so that it can be taped, and leaves no other trace."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from halfcheck import torch_internals
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.tape import randomness
from halfcheck.tape.modes import NoticingDraws
from halfcheck.tape.recorder import Recorder, arguments_at
from halfcheck.tape.schemas import schema_of

CHECKPOINT = "tag_activation_checkpoint"


@dataclass(frozen=True)
class EagerRun:
    results: Any
    written: list[tuple[torch.Tensor, torch.Tensor]]
    """Each activation that the graph changes in place: the copy that this run has changed, and the real one."""
    has_drawn: bool
    random_state: list[torch.Tensor]
    """The state in which the run would have left torch's generators."""

    def has_drawn_like_now(self) -> bool:
        """Tell whether the generators are now where this run would have left them."""
        return not self.has_drawn or all(map(torch.equal, self.random_state, _random_state()))


def eager_form(graph: fx.GraphModule) -> tuple[fx.GraphModule, str | None]:
    """Return a copy of a graph that no backend will change, and the name of a part that cannot be taped, if any."""
    twin = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    obstacles = []
    for name, block in list(twin.named_children()):
        if isinstance(block, fx.GraphModule):
            inner, obstacle = eager_form(block)
            setattr(twin, name, inner)
            obstacles.append(obstacle)
    for node in twin.graph.nodes:
        if torch_internals.is_higher_order(node.target):
            if node.target.name() == CHECKPOINT:
                node.target, node.kwargs = _run_block, {}
            else:
                obstacles.append(node.target.name())
    twin.recompile()
    return twin, next(filter(None, obstacles), None)


def run_without_effects(twin: fx.GraphModule, inputs: Sequence[Any], recorder: Recorder) -> EagerRun:
    """Run a graph under the recorder alone, and then put back its inputs and the random state."""
    before = randomness.snapshot()[randomness.TORCH]
    # No backward pass will come, so nothing is saved for one. An enclosing checkpoint would count what is.
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
    with torch_internals.disable_dispatch_modes(), recorder, unsaved, _Undoing(inputs) as undoing:
        # A write to an activation would also change its history in autograd, which cannot be undone.
        arguments = [x.clone() if torch.is_tensor(x) and x.grad_fn else x for x in inputs]
        results = twin(*arguments)
    with torch_internals.disable_dispatch_modes():
        undoing.undo()
    copies = ((each, x) for each, x in zip(arguments, inputs, strict=True) if each is not x)
    written = [(each, x) for each, x in copies if torch_internals.version_of(each)]
    run = EagerRun(results, written, undoing.has_drawn, _random_state())
    if run.has_drawn:
        randomness.set_state({randomness.TORCH: before})
    return run


class _Undoing(NoticingDraws):
    """Keeps what a graph overwrites in its inputs, such as BatchNorm's statistics."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._storages = {torch_internals.storage_address(x) for x in inputs if _has_storage(x)}
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in arguments_at(schema_of(func).written, args, kwargs or {}):
            if _has_storage(target) and torch_internals.storage_address(target) in self._storages:
                with torch_internals.disable_dispatch_modes():
                    self._overwritten.append((target, target.detach().clone()))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def undo(self) -> None:
        for target, earlier in reversed(self._overwritten):
            target.data.copy_(earlier)


def _has_storage(x: Any) -> bool:
    return torch.is_tensor(x) and is_plain(x) and x.layout == torch.strided


def _random_state() -> list[torch.Tensor]:
    return randomness.snapshot()[randomness.TORCH]


def _run_block(block: Callable[..., Any], *args: Any) -> Any:
    return block(*args)
