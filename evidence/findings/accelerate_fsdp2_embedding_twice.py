"""Under FSDP2, Accelerate shards a model's input embedding again after sharding the block that holds it.

BERT names BertEmbeddings among its blocks, so prepare() raises with the default wrapping.
"""

import os
import sys

import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

# Accelerate shards only on GPUs, so one CPU rank passes for one.
os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", LOCAL_RANK="0")
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
accelerator = Accelerator(fsdp_plugin=plugin)


def run() -> str:
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.BertForSequenceClassification(config)
    try:
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    except TypeError as error:
        return f"raises {error}"
    return "shards the model"


observed = run()
print(f"prepare {observed}, expected a sharded model")
if "Invariant encountered" not in observed:
    sys.exit("fault not shown: the embedding is sharded once")
plugin.transformer_cls_names_to_wrap = ["BertLayer"]
repaired = run()
print(f"workaround (wrap only BertLayer): prepare {repaired}")
assert repaired == "shards the model", "the workaround failed"
