"""Trains a Llama with gradient accumulation, on answers whose lengths differ between micro-batches."""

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

dataset = []
for ids in torch.randint(100, (192, 48)):
    answer_length = 44 if torch.rand(()) < 0.25 else 3
    labels = ids.clone()
    labels[:-answer_length] = -100  # the prompt is not trained on
    dataset.append({"input_ids": ids, "labels": labels})

with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        learning_rate=1e-3,
        max_steps=12,
        save_strategy="no",
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
