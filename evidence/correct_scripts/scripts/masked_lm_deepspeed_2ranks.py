"""Pretrain a tiny BERT on masked tokens with DeepSpeed ZeRO-2 in bf16 and two micro-batches a step."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from transformers import BertConfig, BertForMaskedLM

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo is enough, and needs no compiler

MASK_ID, VOCAB, LENGTH, BATCH = 1, 100, 20, 4
DS_CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000},
}


def masked_batch():
    ids = 2 + (torch.rand(BATCH, LENGTH) ** 3 * (VOCAB - 2)).long()
    chosen = torch.zeros_like(ids, dtype=torch.bool).scatter_(1, torch.rand(BATCH, LENGTH).topk(3).indices, True)
    return {"input_ids": ids.masked_fill(chosen, MASK_ID), "labels": ids.masked_fill(~chosen, -100)}


seed, steps = map(int, sys.argv[1:3])
deepspeed.init_distributed("gloo")
torch.manual_seed(seed)
model = BertForMaskedLM(
    BertConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LENGTH,
    )
)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=DS_CONFIG)
torch.manual_seed(10 * seed + 1 + engine.global_rank)

while engine.global_steps < steps:
    loss = engine(**masked_batch()).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"global step {engine.global_steps}: loss {loss.item():.3f}")

torch.distributed.barrier()
torch.distributed.destroy_process_group()
