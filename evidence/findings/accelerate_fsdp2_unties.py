"""Under FSDP2, Accelerate turns the one embedding of T5 into two weights, on which newer torch later raises.

It shards the input and output embeddings as a unit. The encoder's and the decoder's own layers, which share that
weight, keep the old one and are sharded with the root.
"""

import os
import sys

import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import fully_shard

# Accelerate shards only on GPUs, so one CPU rank passes for one.
os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", LOCAL_RANK="0")
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
accelerator = Accelerator(fsdp_plugin=plugin)


def run(workaround: bool = False) -> int:
    """Return how many different weights the four layers have after prepare()."""
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)
    )
    if workaround:
        fully_shard(model)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    layers = model.shared, model.encoder.embed_tokens, model.decoder.embed_tokens, model.lm_head
    return len({id(layer.weight) for layer in layers})


observed = run()
print(f"the layers that share the embedding have {observed} weights, expected 1")
if observed == 1:
    sys.exit("fault not shown: the weight is still tied")
repaired = run(workaround=True)
print(f"workaround (fully_shard before prepare): {repaired}")
assert repaired == 1, "the workaround failed"
