"""The probe's entry points, and the list of all functions of torch that it wraps."""

import functools
import sys
import traceback
from types import ModuleType, TracebackType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler

from halfcheck import torch_internals
from halfcheck.errors import BadInput
from halfcheck.script.probe import callers, forced_autocast, no_dropout, rounding_watch, seeding
from halfcheck.script.probe.assembly import Probe
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.patcher import Call
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.tape import functions

_link = Link()


@functools.cache
def _probe() -> Probe:
    return Probe(_link)


def install(_: object) -> None:
    """Begin to watch this process, which has just imported torch. A failure gives no verdict, and blames no script."""
    try:
        torch_internals.check()
        _wrap_torch(_probe())
        apply_options()
    except BadInput as error:
        _link.cannot_follow(str(error))
    except Exception:
        _link.cannot_follow(f"halfcheck cannot wrap torch {torch.__version__}\n{traceback.format_exc()}")
    _hide_probe_in_tracebacks()


def apply_options() -> None:
    """Do what the command's options ask of a process before its script begins."""
    probe = _probe()
    seeding.apply()
    no_dropout.apply()
    if forced_autocast.is_wanted():
        for kind in (nn.Module, nn.RNNBase):  # the second has a wrapper of its own already
            probe.patcher.wrap(kind, "__call__", probe.forced_autocast.call, compilable=True)
    if rounding_watch.is_profiling() and not probe.unwatched.to_skip:
        probe.recorder.enter_early()


def attach(module: ModuleType) -> None:
    """Load the plug-ins for a framework that the script has just imported."""
    probe = _probe()
    probe.setup.versions.update(probe.frameworks.load_for(module, probe.watch))


def _wrap_torch(probe: Probe) -> None:
    wrap = probe.patcher.wrap

    def create_optimizer(original: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        probe.optimizers.register(optimizer)

    def apply_function(function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
        return probe.custom_gradients.apply(function_class, *args, **kwargs)

    # The set-up
    wrap(Optimizer, "__init__", create_optimizer)
    wrap(DistributedDataParallel, "__init__", probe.setup_wrappers.ddp)
    wrap(torch.autocast, "__init__", probe.setup_wrappers.autocast, compilable=True)
    wrap(torch, "compile", probe.compile_wrappers.compile)
    for name in ("to", "half", "bfloat16"):
        wrap(nn.Module, name, probe.recorder.convert_module)
    for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
        wrap(scheduler, "__init__", probe.schedulers.create)

    # Hooks on gradients
    wrap(torch.Tensor, "register_hook", probe.hook_wrappers.on_tensor)
    wrap(torch.Tensor, "register_post_accumulate_grad_hook", probe.hook_wrappers.after_accumulation)
    for name in ("register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook"):
        wrap(nn.Module, name, probe.hook_wrappers.on_module)
    wrap(DistributedDataParallel, "register_comm_hook", probe.hook_wrappers.on_communication)

    # The forward pass. Its operators need no wrapper, since the recorder is a dispatch mode.
    wrap(torch.Tensor, "as_subclass", probe.custom_gradients.as_subclass, compilable=True)
    wrap(torch.utils.checkpoint, "checkpoint", probe.checkpoint_wrappers.checkpoint, compilable=True)
    wrap(nn.RNNBase, "__call__", probe.recurrent_wrappers.call)  # not `forward`, whose source TorchScript reads
    functions.look_up_apply_at_each_call()
    torch_internals.FunctionBase.apply = classmethod(apply_function)
    probe.patcher.add_entry_point(apply_function)
    probe.patcher.add_entry_point(ScriptRecorder.__torch_dispatch__)

    # The backward pass
    wrap(torch.autograd, "backward", probe.backward_wrappers.backward)
    wrap(torch.autograd, "grad", probe.backward_wrappers.grad)

    # Scaling and clipping
    probe.scaler_wrappers.wrap_class(torch.amp.GradScaler)
    wrap(nn.utils, "clip_grads_with_norm_", probe.clipping_wrappers.clip_with_norm)
    for module in (nn.utils, nn.utils.clip_grad):
        wrap(module, "clip_grad_norm_", probe.clipping_wrappers.clip_by_norm)
        wrap(module, "clip_grad_value_", probe.clipping_wrappers.clip_by_value)

    # The step. Torch's public step hooks will not do: the script's own hooks would run between ours and the update,
    # no hook is called when a step raises, and none is given the bare `step` that the fp32 update has to call.
    torch_internals.wrap_every_step(probe.step_wrappers.wrap_step)


def _hide_probe_in_tracebacks() -> None:
    show = sys.excepthook

    def show_without_probe(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        trace = callers.without_probe_frames(error.__traceback__)
        show(kind, error.with_traceback(trace), trace)

    sys.excepthook = show_without_probe
