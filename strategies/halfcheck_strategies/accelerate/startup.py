"""Makes Accelerate ready to run, also on a CPU. The adapters for Hugging Face's Trainer use it too."""

import os
from typing import Any

import accelerate
from accelerate.utils import DistributedType
from packaging.version import Version
from torch import nn

from halfcheck import Job, Scenario
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.fsdp import adapters as fsdp_adapters
from halfcheck_strategies.fsdp import units as fsdp_units

FP16_SHIM = "Accelerate is given autocast and a GradScaler, without which its fp16 is fp32 on a CPU"
SHARDING_SHIM = "Accelerate is told that its CPU ranks are GPUs, since it shards only on those"


def name_the_cpu(job: Job) -> None:
    """Have Accelerate call the CPU "cpu". It would choose "cpu:0", to which torch cannot load a checkpoint."""
    if job.device.type == "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def pretend_gpus(job: Job) -> None:
    """Have Accelerate take CPU ranks for GPUs, since it shards only on those."""
    name_the_cpu(job)
    if job.device.type == "cpu":
        accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)


def give_scaler(accelerator: Any, job: Job) -> None:
    """Give the accelerator the scenario's GradScaler under fp16. Call this before anything is prepared."""
    if job.precision == "fp16":
        accelerator.native_amp = True
        accelerator.scaler = scaled.grad_scaler(job)


def configure_fsdp2(job: Job) -> None:
    """Set what `accelerate launch` sets from its config file."""
    pretend_gpus(job)
    for module in job.model().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # it rejects fp32 buffers beside half weights
            for buffer in (each for each in module.buffers() if each.is_floating_point()):
                buffer.data = buffer.data.to(job.dtype)
    blocks = ",".join({type(unit).__name__ for unit in fsdp_units.units(job)} - {"Sequential"})
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_RESHARD_AFTER_FORWARD=str(offers.chosen(job.scenario, "fsdp").get("reshard_after_forward", True)).lower(),
        FSDP_STATE_DICT_TYPE="FULL_STATE_DICT",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP" if blocks else "NO_WRAP",
    )
    if blocks:
        os.environ["FSDP_TRANSFORMER_CLS_TO_WRAP"] = blocks


def fsdp2_refuses(scenario: Scenario) -> str | None:
    if Version(accelerate.__version__) < Version("1.6"):
        return "FSDP2 needs Accelerate 1.6"
    if scenario.clip_value and Version(accelerate.__version__) < Version("1.16"):
        return "clipping by value under FSDP2 needs Accelerate 1.16"
    return fsdp_adapters.fsdp2_refuses(scenario)
