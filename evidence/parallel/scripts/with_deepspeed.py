"""DeepSpeed's pipeline engine, its automatic tensor parallelism, and its mixture of experts, in bf16."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import common
import deepspeed
import torch
from common import VOCABULARY, WIDTH
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from model import Block, Gpt, loss_of
from torch import nn

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo is enough, and needs no compiler
options = common.start(way="pipeline", stage=0)
deepspeed.init_distributed("gloo")
ranks = torch.distributed.get_world_size()
config = {
    "train_micro_batch_size_per_gpu": common.ROWS,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 2**16, "allgather_bucket_size": 2**16},
    "zero_allow_untested_optimizer": True,
}


class Mixture(MoE):
    def forward(self, x):
        return super().forward(x)[0]


def start(model, weights):
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(weights, 1e-2), config=config)[0]


def train(engine, batches, loss_of_batch):
    for tokens, targets in batches:
        engine.backward(loss_of_batch(tokens, targets))
        engine.step()


if options.way == "pipeline":
    embedding = ("embedding", nn.Embedding, VOCABULARY, WIDTH)
    head = TiedLayerSpec(*embedding, forward_fn=lambda layer, x: x @ layer.weight.T / WIDTH)
    layers = [TiedLayerSpec(*embedding), LayerSpec(Block), LayerSpec(Block), head]
    model = PipelineModule(layers, ranks // options.replicas, loss_fn=loss_of, partition_method="uniform")
    engine = start(model, model.parameters())
    batches = common.batches(engine.grid.get_data_parallel_rank(), options.replicas)
    for _ in range(common.STEPS // 2):
        engine.train_batch(batches)
elif options.way == "tensor":
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    config["tensor_parallel"] = {"autotp_size": ranks // options.replicas}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    engine = deepspeed.initialize(model=model, config=config)[0]
    batches = common.batches(engine.mpu.get_data_parallel_rank(), options.replicas)
    train(engine, batches, lambda tokens, targets: loss_of(engine(tokens).logits, targets))
else:
    model = Gpt()
    for block in model.blocks.values():
        block.mlp = Mixture(WIDTH, block.mlp, num_experts=4, ep_size=ranks // options.replicas, use_rts=False)
    engine = start(
        model, split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    )
    train(engine, common.batches(engine.global_rank, ranks), lambda tokens, targets: loss_of(engine(tokens), targets))
