"""Watches a model's linear layers for casts to fp8, which neither their weights nor their results show."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from halfcheck.record.fp8_casts import Fp8Casts
from halfcheck.record.kernels import Fp8Use, LayerPass
from halfcheck.spec.precision import FP8, name_of
from halfcheck.tape.modes import Mode
from halfcheck.tensors.values import floats


class Fp8LayerWatch(Mode):
    """A dispatch mode that is in force only while a watched layer runs, forwards or backwards."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[LayerPass] = []  # a backward pass may run a checkpointed layer again
        self._dtypes: dict[LayerPass, set[str]] = {}
        self._casts = Fp8Casts(place=lambda: self._running[-1].layer)

    def watch(self, name: str, layer: nn.Module) -> None:
        # Compiled code would hide its casts from a dispatch mode, so a watched layer runs eagerly.
        layer.forward = torch.compiler.disable(partial(self._forward, name, layer.forward))

    def take(self) -> Fp8Use:
        """Return what the layers have done since the last call."""
        dtypes, self._dtypes = self._dtypes, {}
        return Fp8Use(dtypes, self._casts.take())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._casts.is_of_interest(func, args, kwargs):
            return func(*args, **kwargs)
        before = args[0].clone()  # a clamp may work in place
        result = func(*args, **kwargs)
        self._casts.note(func, before, args[0], result)
        if result.dtype in FP8:
            self._dtypes[self._running[-1]].add(name_of(result.dtype))
        return result

    def _forward(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin(LayerPass(name, in_backward=False))
        try:
            output = forward(*args, **kwargs)
        finally:  # checkpointing ends a recomputation early by raising an exception inside the layer
            self._end()
        for node in _nodes_between(floats((args, kwargs)), floats(output)):
            node.register_prehook(partial(self._begin, LayerPass(name, in_backward=True)))
            node.register_hook(self._end)
        return output

    def _begin(self, running: LayerPass, *_: Any) -> None:
        self._running.append(running)
        self._dtypes.setdefault(running, set())
        if len(self._running) == 1:
            self.__enter__()

    def _end(self, *_: Any) -> None:
        self._running.pop()
        if not self._running:
            self.__exit__(None, None, None)


def _nodes_between(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Iterator[Node]:
    """Yield the nodes of autograd's graph that make up one layer's backward pass."""
    seen = {x.grad_fn for x in inputs}
    waiting = [x.grad_fn for x in outputs]
    while waiting:
        node = waiting.pop()
        # A node that leads nowhere only stores a weight's gradient, and outlives the pass.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
            yield node
