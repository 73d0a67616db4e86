"""Trains a Llama with gradient accumulation, in a Trainer subclass whose compute_loss returns a mean."""

import tempfile

import torch
import transformers


class SmoothingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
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
        gradient_accumulation_steps=4,
        learning_rate=1e-3,
        max_steps=12,
        save_strategy="no",
        report_to=[],
    )
    SmoothingTrainer(model, arguments, train_dataset=dataset).train()
