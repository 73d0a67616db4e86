"""The context in which a script's pass is replayed, free of the script's own settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from halfcheck import torch_internals
from halfcheck.replay.step import replaying
from halfcheck.script.probe.passes import TapedPass
from halfcheck.tape import randomness
from halfcheck.tensors import tf32


@contextmanager
def in_true_fp32(taped: TapedPass) -> Iterator[None]:
    """Suspend the script's process-wide settings that would make a replay compute with fewer bits."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(default_dtype, torch.float32))
    try:
        draws = randomness.undisturbed() if taped.calls_script else nullcontext()
        # A custom function may call compiled code, which would have to be compiled anew for fp32.
        may_compile = taped.calls_script and torch_internals.dynamo_is_imported()
        eagerly = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eagerly, tf32.turned_off(), replaying(taped.custom_kernels()), draws, _on_its_gpu(taped):
            yield
    finally:
        torch.set_default_dtype(default_dtype)


def _on_its_gpu(taped: TapedPass) -> AbstractContextManager[object]:
    """Make the pass's GPU the current one. A new thread starts on the first, and Triton launches on the current."""
    gpu = gpu_of(taped)
    return torch.cuda.device(gpu) if gpu else nullcontext()


def gpu_of(taped: TapedPass) -> torch.device | None:
    devices = (leaf.contents.device for leaf in taped.leaves.values())
    return next((device for device in devices if device.type == "cuda"), None)
