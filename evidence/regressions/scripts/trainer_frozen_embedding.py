"""Trains a Llama whose embedding is frozen, with reentrant gradient checkpointing."""

import sys
import tempfile

import torch

sys.modules["kernels"] = None  # old releases of transformers fail to import beside a current one
import transformers  # noqa: E402

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
model.get_input_embeddings().requires_grad_(False)
tokens = torch.randint(100, (192, 24))
labels = tokens.clone()
labels[:, :4] = -100  # the prompt is not trained on
dataset = [{"input_ids": ids, "labels": targets} for ids, targets in zip(tokens, labels, strict=True)]

with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=4,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        learning_rate=1e-3,
        max_steps=12,
        save_strategy="no",
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
