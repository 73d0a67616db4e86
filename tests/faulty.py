"""Strategies that crash, hang, leak or are slightly off, for the tests of isolation and the launchers."""

import ctypes
import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from halfcheck_strategies.apex import O2
from halfcheck_strategies.fsdp import Fsdp2
from halfcheck_strategies.native import NativeAmp


class Healthy(O2):
    precisions = ("fp16",)


class HealthyToo(Healthy):
    pass


def fill_the_disk():
    with open("/dev/full", "w") as file:
        file.write("checkpoint")


def raise_an_error():
    raise ValueError("a made-up error")


def hang_here():
    time.sleep(3600)


def kill_the_template():
    os.kill(os.getppid(), signal.SIGKILL)
    hang_here()


FAULTS = {
    "raises": raise_an_error,
    "exits": lambda: os._exit(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfaults": lambda: ctypes.string_at(0),
    "hangs": hang_here,
    "mismatches": lambda: dist.all_reduce(torch.zeros(4321)),
    "orphaned": kill_the_template,
    "diskfull": fill_the_disk,
}


class Faulty(Healthy):
    def __init__(self, fault, rank):
        self.fault, self.rank = fault, rank

    def step(self, batches):
        if self.job.rank == self.rank and self.scaler.clean == 2:
            print(f"last words of rank {self.rank}")
            FAULTS[self.fault]()
        super().step(batches)


globals().update({f"{fault}{rank}": Faulty(fault, rank) for fault in FAULTS for rank in (0, 1)})


class FailsOnce(Healthy):
    def step(self, batches):
        if (self.job.rank, self.job.scenario.name) == (1, "adam"):
            raise_an_error()
        super().step(batches)


class Lingers(Healthy):
    """Starts a process, leaves a file, says that it has done so, and waits."""

    def step(self, batches):
        subprocess.Popen(["sleep", "3600"])
        Path(os.environ["TMPDIR"], "litter").touch()
        Path(f"waiting-{self.job.rank}").touch()
        hang_here()


class Leaky(Healthy):
    """Trains well, then ruins torch and the environment for whatever comes next in its process."""

    def train(self, job):
        super().train(job)
        linear = F.linear
        F.linear = lambda *arguments: 2 * linear(*arguments)
        os.environ["LEAKED"] = "yes"


class Witness(Healthy):
    def train(self, job):
        assert "LEAKED" not in os.environ, "the environment leaked"
        assert F.linear is torch._C._nn.linear, "the patch leaked"
        super().train(job)


class GrowthAndMore(Healthy):
    def unscale(self):
        super().unscale()
        if self.scaler.clean + 1 == self.scaler.settings.interval:
            for gradient in self.gradients():
                gradient.mul_(0.5)
            self.gradients()[0].view(-1)[0] = 0


class OffByAbout(O2):
    """Multiplies the gradient by the number that stands as the scenario's description."""

    def unscale(self):
        super().unscale()
        for gradient in self.gradients():
            gradient.mul_(float(self.job.scenario.about))


class OneTensorOff(O2):
    """The scenario's description is a number and a parameter, whose gradient alone is multiplied by it."""

    def unscale(self):
        super().unscale()
        factor, name = self.job.scenario.about.split()
        self.masters[name].grad.mul_(float(factor))


class OneTensorOffUnderAutocast(NativeAmp):
    def clip(self):
        factor, name = self.job.scenario.about.split()
        self.parameters[name].grad.mul_(float(factor))


class FrozenInHalf(NativeAmp):
    """Is right: it stores frozen weights in half, as LoRA recipes do."""

    def setup(self, job):
        for weight in job.model().parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.to(job.dtype)
        super().setup(job)


class DeclaresRoundedBuffers(NativeAmp):
    def policy(self, precision):
        return replace(super().policy(precision), buffers="half")

    def setup(self, job):
        for buffer in job.model().buffers():
            buffer.copy_(buffer.to(job.dtype))
        super().setup(job)


class RoutesOtherwise(NativeAmp):
    """Is right, but runs the router in fp32, so that near ties fall unlike in plain autocast."""

    def setup(self, job):
        for name, module in job.model().named_modules():
            if name.endswith("router"):
                module.forward = torch.autocast(job.device.type, enabled=False)(module.forward)
        super().setup(job)


class Fsdp2KeepingArguments(Fsdp2):
    """Right: only the root casts its inputs."""

    def wrap(self, job):
        model = job.model()
        mesh = init_device_mesh(job.device.type, (job.world_size,))
        for block in model.model.blocks:
            fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(job.dtype, cast_forward_inputs=False))
        return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(job.dtype))


class NeverMoves(NativeAmp):
    def step(self, batches):
        before = {name: weight.detach().clone() for name, weight in self.parameters.items()}
        super().step(batches)
        for name, weight in self.parameters.items():
            weight.data.copy_(before[name])


class NoFeatures(NativeAmp):
    def policy(self, precision):
        return replace(super().policy(precision), features=frozenset())


class TenPercentOff(NativeAmp):
    """`about` names a parameter whose gradient also points another way."""

    def setup(self, job):
        super().setup(job)
        for name, weight in self.parameters.items():
            weight.register_hook(lambda gradient: gradient * 0.9)
            if name == job.scenario.about:
                weight.register_hook(lambda gradient: gradient + 0.3 * gradient.roll(1))


class UpdatesTwice(O2):
    def update(self):
        super().update()
        super().update()


class RowsLost(O2):
    def clip(self):
        max(self.gradients(), key=torch.numel)[700:708] = 0
        super().clip()
