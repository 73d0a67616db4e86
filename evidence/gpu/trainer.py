"""Trains a Llama under Hugging Face's Trainer: in bf16, with grouped queries, padding, dropout and checkpointing.

With --halve, one weight gets half of its gradient.
"""

import sys
import tempfile

import models
import torch
import transformers

torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, use_cache=False)).cuda()
if "--halve" in sys.argv:
    fault = models.halve_gradient(model.model.layers[0].mlp.up_proj.weight)
rows = []
for index, tokens in enumerate(torch.randint(32, (64, 8))):
    is_token = torch.arange(8) < 8 - index % 2
    rows.append({"input_ids": tokens, "attention_mask": is_token.long(), "labels": tokens.where(is_token, -100)})
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        bf16=True,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    torch.backends.fp32_precision = "tf32"  # what `tf32=True` does, once it has asked for the release of CUDA
    transformers.Trainer(model, arguments, train_dataset=rows).train()
