"""Wraps the parts of torch through which every script trains."""

import functools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import _SingleLevelFunction
from torch.optim import Optimizer

from halfcheck.script.probe import autograd, backward, places
from halfcheck.script.probe.scaler_patches import ScalerPatches
from halfcheck.script.probe.updates import Receipt
from halfcheck.script.probe.watcher import Watcher
from halfcheck.spec.precision import name_of
from halfcheck.tape import functions

Call = Callable[..., Any]
# A replay cannot call these hooks, and each may change a gradient.
OPAQUE_HOOKS = (
    (torch.Tensor, "register_post_accumulate_grad_hook"),
    (nn.Module, "register_backward_hook"),
    (nn.Module, "register_full_backward_hook"),
    (nn.Module, "register_full_backward_pre_hook"),
    (nn.parallel.DistributedDataParallel, "register_comm_hook"),
)


@functools.cache
def _watcher() -> Watcher:
    return Watcher()


def attach(module: Any) -> None:
    """Wrap a framework that the script has just imported."""
    _watcher().attach(module)


def install(_: Any) -> None:
    """Begin to watch this process, which has just imported torch."""
    watcher = _watcher()
    wrappers: list[tuple[Any, str, Call]] = [
        (torch.autograd, "backward", backward.backward),
        (torch.autograd, "grad", backward.grad),
        (nn.utils, "clip_grads_with_norm_", _clip_norm),
        (torch.Tensor, "register_hook", autograd.register_hook),
        (Optimizer, "__init__", _create_optimizer),
        (torch, "compile", _compile),
        (torch.autocast, "__init__", _autocast),
        (nn.parallel.DistributedDataParallel, "__init__", _ddp),
        *((owner, name, _opaque_hook) for owner, name in OPAQUE_HOOKS),
        *((owner, "clip_grad_norm_", _clip_norm) for owner in (nn.utils, nn.utils.clip_grad)),
        *((owner, "clip_grad_value_", _clip_value) for owner in (nn.utils, nn.utils.clip_grad)),
    ]
    for owner, name, wrapper in wrappers:
        watcher.wrap(owner, name, partial(wrapper, watcher))
    functions.look_up_apply_at_each_call()
    _SingleLevelFunction.apply = classmethod(lambda *args, **kwargs: autograd.apply(watcher, *args, **kwargs))  # type: ignore[attr-defined]
    # Torch puts this around the `step` of each class of optimizer.
    hooked = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: hooked(_watched_step(watcher, step)))  # type: ignore[method-assign,assignment]
    ScalerPatches(watcher).wrap(torch.amp.GradScaler)
    show = sys.excepthook
    sys.excepthook = lambda kind, error, trace: show(kind, _trimmed(error), error.__traceback__)


def _trimmed(error: BaseException) -> BaseException:
    return error.with_traceback(places.without_ours(error.__traceback__))


def _create_optimizer(watcher: Watcher, original: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    watcher.track(optimizer)


def _watched_step(watcher: Watcher, step: Call) -> Call:
    @functools.wraps(step)
    def watched(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if watcher.busy:
            return step(optimizer, *args, **kwargs)
        with watcher.stepping(optimizer):
            current = watcher.step
            receipts: list[Receipt] = []
            assert current

            def receive() -> None:
                with watcher.aside():
                    receipts[:] = current.receive(optimizer, kwargs)
                current.innermost = receipts

            def then_receive(closure: Call) -> Any:
                loss = closure()
                receive()
                return loss

            receive()
            if args and callable(args[0]):
                args = (partial(then_receive, args[0]), *args[1:])
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = partial(then_receive, kwargs["closure"])
            result = step(optimizer, *args, **kwargs)
            if current.innermost is receipts:  # or else it has left the update to another optimizer
                with watcher.aside():
                    current.updated(optimizer, step, receipts)
        return result

    return watched


def _clip_norm(watcher: Watcher, original: Call, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("error_if_nonfinite") and watcher.overflow_is_due():
        kwargs["error_if_nonfinite"] = False
        watcher.setup.remarks.add(
            f"the clipping at {places.place()} raises on an overflow, which a dynamic scale is bound to meet. "
            "It was let through on the provoked one; pass error_if_nonfinite=False to get past the real ones"
        )
    return watcher.clipping(max_norm, partial(original, parameters, max_norm, *args, **kwargs))


def _clip_value(watcher: Watcher, original: Call, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
    return watcher.clipping(clip_value, partial(original, parameters, clip_value, *args, **kwargs), by_value=True)


def _opaque_hook(watcher: Watcher, original: Call, *args: Any, **kwargs: Any) -> Any:
    if not watcher.is_plumbing(places.caller()) or original.__name__ == "register_comm_hook":
        watcher.doubt(f"the hook that {original.__name__} is given at {places.place()} may change gradients")
    return original(*args, **kwargs)


def _ddp(watcher: Watcher, original: Call, *args: Any, **kwargs: Any) -> None:
    watcher.saw("ddp", "DDP")
    original(*args, **kwargs)


def _autocast(watcher: Watcher, original: Call, context: Any, *args: Any, **kwargs: Any) -> None:
    original(context, *args, **kwargs)
    asked = args[2] if len(args) > 2 else kwargs.get("enabled", True)
    if asked and not context._enabled and torch.is_grad_enabled() and not watcher.is_plumbing(places.caller()):
        watcher.setup.asked.setdefault(name_of(context.fast_dtype), f"{context.device} autocast at {places.place()}")


def _compile(watcher: Watcher, original: Call, model: Any = None, **kwargs: Any) -> Any:
    """Compiled code cannot be taped, so it runs eagerly, and the verdict says so."""
    if kwargs.get("disable"):
        return original(model, **kwargs)
    if model is None:
        return partial(_compile, watcher, original, **kwargs)
    torch.compiler.set_stance("force_eager")
    compiled, name = original(model, **kwargs), getattr(model, "__qualname__", type(model).__name__)

    def note(*_: Any) -> None:
        watcher.setup.not_seen.add(f"what torch.compile makes of {name}, which ran eagerly")

    @functools.wraps(compiled)
    def noted(*args: Any, **more: Any) -> Any:
        note()
        return compiled(*args, **more)

    if isinstance(compiled, nn.Module):
        note()
        return compiled
    return noted
