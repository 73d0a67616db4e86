"""Arguments and CPU shims for starting Fabric, and Lightning's Trainer, which is built on it."""

import os
from typing import Any

import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment

from halfcheck import Job, Scenario

PRECISIONS = {"fp16": "16-mixed", "bf16": "bf16-mixed"}
FP16_SHIM = "Lightning is given the fp16 plugin itself, since on a CPU it turns 16-mixed into bf16"
DEEPSPEED_SHIM = "Lightning's DeepSpeed strategy skips its test for CUDA, and gets numbered CPU devices"


def layout(job: Job) -> dict[str, Any]:
    """Return the numbers of devices and nodes, as keyword arguments."""
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"devices": devices, "num_nodes": job.world_size // devices}


def launched() -> dict[str, Any]:
    """Return the strategy's arguments for ranks that something else has started, as under torchrun."""
    return {
        "cluster_environment": TorchElasticEnvironment(),
        "process_group_backend": torch.distributed.get_backend(),
    }


def numbered_cpus(devices: int) -> list[torch.device]:
    """Return CPU devices with an index, which Lightning's DeepSpeed strategy requires."""
    return [torch.device("cpu", index) for index in range(devices)]


def refuses_clipping(scenario: Scenario, precision: str) -> str | None:
    fused = precision == "fp16" and scenario.optimizer.kernel == "fused"
    clips = scenario.clip_norm or scenario.clip_value
    return "Lightning does not clip for a fused optimizer" if fused and clips else None
