"""Stands around each backward pass of a script: cuts its tape, and notes what it adds to the gradients."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from halfcheck.script.probe import losses, places
from halfcheck.script.probe.autograd import Hook, setting
from halfcheck.script.probe.held import weights_in
from halfcheck.script.probe.passes import TapedPass, with_gradient
from halfcheck.script.probe.recorder import Leaf
from halfcheck.script.probe.step import rank_and_ranks
from halfcheck.script.probe.watcher import Watcher
from halfcheck.tape.tape import Value
from halfcheck.tensors.store import TensorFile
from halfcheck.tensors.values import local


def backward(watcher: Watcher, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.autograd.backward`."""
    recorder, roots = watcher.recorder, _listed(tensors)
    if recorder.in_function:
        watcher.doubt(f"a custom function runs a backward pass of its own, at {places.place()}")
    if recorder.in_backward or recorder.in_function or not watcher.recording:
        return original(tensors, *args, **kwargs)
    if not all(torch.is_tensor(root) and root.requires_grad for root in roots):
        return original(tensors, *args, **kwargs)  # it is about to raise
    if isinstance(kwargs.get("inputs"), Iterator):
        kwargs["inputs"] = list(kwargs["inputs"])
    taped = cut_tape(watcher, roots, _listed(args[0] if args else kwargs.get("grad_tensors")), kwargs.get("inputs"))
    with ExitStack() as stack:
        with watcher.aside():
            watcher.look()
            watcher.ledger.before_pass()
            _poison(watcher, taped, stack)
        with recorder.paused(), setting(recorder, in_backward=True):
            result = original(tensors, *args, **kwargs)
    with watcher.aside():
        reached: dict[torch.Tensor, None] = {}
        for tracked, engine, held in watcher.optimizers():
            tensors = [x for x, pieces in held.items() if any(piece.weight in taped.reached for piece in pieces)]
            if engine and tensors:
                tracked.passes.append(taped)
            reached |= dict.fromkeys(() if engine else tensors)
        watcher.ledger.after_pass(taped, reached)
        watcher.scale_read_since.discard("pass")
        recorder.prune()
    return result


def grad(watcher: Watcher, original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.autograd.grad`. With `create_graph`, it is a part of the forward pass."""
    recorder, roots = watcher.recorder, _listed(outputs)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    inside = recorder.in_backward or recorder.in_function or kwargs.get("create_graph") or any(args[2:3])
    if inside or kwargs.get("is_grads_batched") or not all(getattr(x, "requires_grad", False) for x in roots):
        return original(outputs, inputs, *args, **kwargs)
    with watcher.aside():
        held = watcher.all_held()
        watcher.look()
    if not any(torch.is_tensor(x) and x in held for x in _listed(inputs)):
        return original(outputs, inputs, *args, **kwargs)
    taped = cut_tape(watcher, roots, _listed(args[0] if args else kwargs.get("grad_outputs")), inputs)
    with recorder.paused(), setting(recorder, in_backward=True):
        result = original(outputs, inputs, *args, **kwargs)
    with watcher.aside():
        pairs = zip(_listed(inputs), result, strict=True)
        file = TensorFile()
        watcher.ledger.computed = {x: (taped, file.copy(local(found))) for x, found in pairs if found is not None}
    return result


def cut_tape(watcher: Watcher, roots: list[torch.Tensor], seeds: list[Any], inputs: Any) -> TapedPass:
    recorder, place, whole = watcher.recorder, places.place(), roots[0]
    seeded = any(seed is not None for seed in seeds)
    if len(roots) > 1 or seeded:
        with torch.enable_grad():
            pairs = zip(roots, seeds or [None] * len(roots), strict=True)
            whole = sum((x.float() if seed is None else x.float() * seed.detach()).sum() for x, seed in pairs)  # type: ignore[assignment]
    with watcher.aside():
        root = recorder.value_of(whole)
        tape = recorder.tape(root)
        flowing = with_gradient(tape, root)
        if unseen := next((recorder.foreign[value] for value in flowing if value in recorder.foreign), None):
            watcher.cannot_follow(
                f"a part of the loss, which ends in {unseen}, could not be taped. It was computed by a kernel that "
                "bypasses torch's operators, on a tensor subclass, in another thread, or before any optimizer existed"
            )
        chosen = {id(x) for x in _listed(inputs)}
        leaves: dict[Value, Leaf] = {}
        others: dict[Value, Leaf] = {}
        for value in tape.weights:
            leaf = recorder.leaves[value]
            wanted = value in flowing and leaf.tensor.requires_grad and (not chosen or id(leaf.tensor) in chosen)
            (leaves if wanted else others)[value] = leaf
            tape.hooks[value] = [x for x in (leaf.tensor._backward_hooks or {}).values() if isinstance(x, Hook)]
        weights = {piece.weight for leaf in leaves.values() for piece in leaf.pieces}
        engines = [engine for _, engine, held in watcher.optimizers() if engine and weights & weights_in(held).keys()]
        if len(engines) > 1:
            watcher.doubt(f"the backward pass at {place} reaches the weights of several engines")
        promise = watcher.promise
        promise = promise if promise and (promise.any_caller or watcher.is_plumbing(places.caller())) else None
        promise = promise or next((engine.promise for engine in engines), None)
        scale = next((watcher.reader(engine.scaler).read().scale for engine in engines if engine.scaler), None)
        first: Value = recorder.value_of(roots[0])
        count, size = promise.count if promise else None, whole.sum().item()
        loss = losses.take_apart(tape.operators, first, size, recorder.origins, watcher.is_plumbing, scale, count)
        if seeded and watcher.last_scaler and loss.scale == 1:
            watcher.doubt(f"the backward pass at {place} is given a gradient, which may hold the loss scale")
        site, steps = places.site(), recorder.steps
        taped = TapedPass(tape, leaves, others, size, loss, promise, place, site, watcher.reentrant, steps)
        cuts = (recorder.cut_off[value] for value in flowing if value in recorder.cut_off)
        detached = [*taped.detached(recorder.origins, flowing), *((leaf, at) for each, at in cuts for leaf in each)]
        watcher.usage.add(taped, detached, watcher.all_held())
        _note_limits(watcher, taped)
    return taped


def _note_limits(watcher: Watcher, taped: TapedPass) -> None:
    for name in taped.kernels():
        watcher.setup.not_seen.add(f"whether the backward pass of {name} is right: the fp32 replay calls it too")
    if any(leaf.value.device.type == "cuda" for leaf in taped.leaves.values()):
        allowed = {"mm": torch.get_float32_matmul_precision() != "highest", "conv": torch.backends.cudnn.allow_tf32}
        in_fp32 = {str(x.function) for x in taped.tape.operators if all(y.dtype == torch.float32 for y in x.inputs)}
        if any(allowed[kind] and kind in name for kind in allowed for name in in_fp32):
            watcher.doubt("fp32 operators may run in TF32, whose rounding is not part of the budget")


def _poison(watcher: Watcher, taped: TapedPass, stack: ExitStack) -> None:
    """If an overflow is due, make one element of one gradient infinite, on the last rank alone."""
    rank, ranks = rank_and_ranks()
    for tracked, _, held in watcher.optimizers():
        if (
            tracked.provoke != "overflow"
            or tracked.has_injected_inf
            or taped.site not in tracked.sites
            or rank != ranks - 1
        ):
            continue
        pieces = [(leaf, piece) for leaf in taped.leaves.values() for piece in leaf.pieces if piece.length]
        own = weights_in(held)
        for leaf, piece in [pair for pair in pieces if pair[1].weight in own][-1:]:

            def overflow(gradient: Any, piece: Any = piece, tracked: Any = tracked) -> Any:
                if gradient is None or gradient.is_sparse:
                    return gradient
                taped.has_injected_inf, tracked.has_injected_inf, spoilt = (
                    piece.weight,
                    True,
                    gradient.contiguous().clone(),
                )
                spoilt.view(-1)[piece.offset] = math.inf
                return spoilt

            stack.enter_context(leaf.tensor.register_hook(overflow))


def _listed(items: Any) -> list[Any]:
    if isinstance(items, dict):
        return list(items.values())
    if isinstance(items, Iterable) and not torch.is_tensor(items):
        return list(items)
    return [] if items is None else [items]
