"""With label smoothing under FSDP2, the Trainer has a causal model predict each token from itself.

It shifts the labels only if the model's class has a known name, and FSDP2 puts "FSDP" in front of that name.
"""

import sys
import tempfile

import torch
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import fully_shard

TOKENS, SMOOTHING = torch.tensor([[3, 4, 5, 6, 7]]), 0.1


def smoothed(outputs, labels: torch.Tensor, num_items_in_batch=None, shift: int = 1) -> torch.Tensor:
    return F.cross_entropy(outputs.logits[0, : labels.shape[1] - shift], labels[0, shift:], label_smoothing=SMOOTHING)


torch.manual_seed(0)
sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=1.0))
expected, unshifted = (round(smoothed(model(TOKENS), TOKENS, shift=shift).item(), 3) for shift in (1, 0))
with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(output, use_cpu=True, label_smoothing_factor=SMOOTHING)
    stock = transformers.Trainer(model, arguments)
    own = transformers.Trainer(model, transformers.TrainingArguments(output, use_cpu=True), compute_loss_func=smoothed)


def loss(trainer: transformers.Trainer) -> float:
    return round(trainer.compute_loss(model, {"input_ids": TOKENS, "labels": TOKENS}).item(), 3)


assert loss(stock) == expected, "the loss is wrong even without FSDP2"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
fully_shard(model)  # as the Trainer has Accelerate do
print(f"the loss is {loss(stock)}, expected {expected}; with unshifted labels it would be {unshifted}")
if loss(stock) != unshifted:
    sys.exit("fault not shown: the labels are shifted")
print(f"workaround (smooth in a compute_loss_func): {loss(own)}")
assert loss(own) == expected, "the workaround failed"
