"""Trains a BERT sequence classifier with the stock Trainer and gradient accumulation."""

import tempfile

import torch
import transformers

transformers.set_seed(0)
config = transformers.BertConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, num_labels=3
)
model = transformers.BertForSequenceClassification(config)
dataset = [{"input_ids": ids, "labels": ids[0] % 3} for ids in torch.randint(1, 100, (192, 24))]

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
