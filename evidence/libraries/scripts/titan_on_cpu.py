"""Runs torchtitan's Trainer on the CPU, with gloo and a made-up text."""
# ruff: noqa: E402

import dataclasses
import os
import random
import sys
from unittest import mock

import datasets
import tiny_text
import torch

# The kernels for experts need Triton, and Llama has no experts.
sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()

from torchtitan import train
from torchtitan.components import metrics
from torchtitan.distributed import parallel_dims
from torchtitan.hf_datasets import DatasetConfig, text_datasets
from torchtitan.models.llama3 import llama3_args

# torchtitan takes CUDA where it finds no accelerator. It uses `device_module` only to select and synchronize the device
# and to log its memory.
device = mock.Mock()
device.get_device_name.return_value = "CPU"
device.current_device.return_value = 0
device.get_device_properties.return_value.total_memory = 2**30
device.memory_stats.return_value = {}
for module in train.utils, train.dist_utils, parallel_dims, metrics:
    module.device_type, module.device_module = "cpu", device

random.seed(0)
text = datasets.Dataset.from_list([{"text": tiny_text.sentence()} for _ in range(1024)])  # torchtitan splits it by rank
text_datasets.DATASETS["words"] = DatasetConfig("words", lambda _: text, lambda row: row["text"])
llama3_args["narrow"] = dataclasses.replace(
    llama3_args["debugmodel"], dim=32, n_layers=2, n_heads=4, multiple_of=32, vocab_size=64
)


def run(options):
    """Train with these options of torchtitan's command line."""
    assets = f"tokenizer{os.environ['RANK']}"
    tiny_text.tokenizer().save_pretrained(assets)
    shared = f"""
        --model.name llama3 --model.hf_assets_path {assets} --debug.seed 0 --comm.train_timeout_seconds 600
        --training.dataset words --training.seq_len 16 --training.steps 30 --lr_scheduler.warmup_steps 2
        --training.local_batch_size 2 --training.mixed_precision_param bfloat16
    """
    train.init_logger()
    trainer = train.Trainer(train.ConfigManager().parse_args(f"{shared} {options}".split()))
    for module in (module for part in trainer.model_parts for module in part.modules()):
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo lacks the PREMUL_SUM that a divide factor calls for
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()
