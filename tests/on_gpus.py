"""Workloads and strategies for the tests of the CUDA path. Each strategy raises if what it watches goes wrong."""

import collections
import dataclasses
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint

from halfcheck_strategies.deepspeed import DeepSpeed
from halfcheck_strategies.native import NativeAmp

SMOOTHING = torch.tensor([0.1, 0.2, 0.3, 0.4])


@dataclasses.dataclass(frozen=True)
class Targets:
    classes: torch.Tensor
    source: str = "train"


class Shifted(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.shift = torch.linspace(0, 1, sizes[1])  # no buffer, so `.to` leaves it behind

    def forward(self, x):
        return (out := super().forward(x)) + self.shift.to(out.dtype)


def model():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), Shifted(32, 4))


def written_for_the_cpu():
    """Its batches hide their tensors, and its loss holds some, makes some, and needs others to stay on the CPU."""
    weighted = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3, 4]))

    def loss(model, batch):
        logits = model(batch["x"]).float() + SMOOTHING
        packed = model(batch["packed"].data).float().square().mean() * batch["packed"].batch_sizes.numpy()[0]
        return weighted(logits, batch["y"].classes) + (logits * torch.arange(4)).mean() + packed

    def batch():
        packed = pack_sequence([torch.randn(3, 16), torch.randn(2, 16)])
        return collections.UserDict(x=torch.randn(8, 16), y=Targets(torch.randint(4, (8,))), packed=packed)

    return model(), [batch() for _ in range(4)], loss


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(16, 16), nn.Linear(16, 4)

    def block(self, x):
        return self.inner(x).masked_fill(torch.ones(5, 16).triu(8).bool(), 0).tanh()

    def forward(self, x):
        return self.last(checkpoint(self.block, x, use_reentrant=False))


def makes_its_own_tensors():
    """It gathers its loss in a new tensor, recomputes a new mask, and has lengths, draws and metrics for the CPU."""
    draws = torch.Generator()

    def loss(model, batch):
        out = model(batch[0]).float()
        each = torch.zeros(2, 2)
        each[0][0] = out.square().mean()
        each[1].add_(pack_padded_sequence(out, batch[1], batch_first=True).data.mean())
        return (each * torch.rand(2, 2, generator=draws)).sum() * (out.detach().numpy().size > 0)

    return Masked(), [(torch.randn(2, 5, 16), torch.tensor([5, 3])) for _ in range(4)], loss


def asks_for_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True

    def loss(model, x):
        torch.set_float32_matmul_precision("high")
        with torch.autocast("cuda", enabled=False):
            fine = torch.full((2, 2), 1 + 2**-20, device=x.device)
            assert fine.mm(fine)[0, 0] > 2, "this product ran in TF32"
        return F.mse_loss(model(x), x[:, :4])

    return model(), [torch.randn(8, 16) for _ in range(4)], loss


class NeverWaits(NativeAmp):
    def forward(self, batch):
        waits = sys.modules["emulated_runtime"].library.waits_so_far
        before = waits()
        loss = super().forward(batch)

        def require_no_wait(_):
            hook.remove()  # in the second step DDP itself waits, to agree on its buckets
            assert waits() == before or self.job._step == 1, "the host waited for the device between the layers"

        hook = next(self.model.parameters()).register_hook(require_no_wait)  # the last that the backward pass reaches
        return loss


class Patient(DeepSpeed):
    def __init__(self):
        super().__init__(2)

    def setup(self, job):
        super().setup(job)
        groups = list(dist.distributed_c10d._world.pg_map)
        assert len(groups) > 1, "DeepSpeed made no group of its own"
        assert all(group._get_backend(job.device).options._timeout > timedelta(hours=1) for group in groups)


class Forked(DeepSpeed):
    """A spawned rank has not been through the template's warm-up."""

    def __init__(self):
        super().__init__(0)

    def warm_up(self, device):
        super().warm_up(device)
        Forked.template = os.getpid()
        cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"]  # which only a CUDA build of torch reads

    def setup(self, job):
        assert Forked.template == os.getppid()
        super().setup(job)
