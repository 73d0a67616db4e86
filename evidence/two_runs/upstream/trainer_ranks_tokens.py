"""A Trainer on two ranks averages the ranks' mean losses, where one rank takes the mean over all tokens.

The same 8 rows give another gradient when they have unequal numbers of targets. The fault is in transformers 4.53.3,
and 4.54.1 does not have it. The report is https://github.com/huggingface/transformers/issues/39392.
"""

import os
import sys
import tempfile

import torch

sys.modules["kernels"] = None  # old releases of transformers fail to import beside a current one
import transformers  # noqa: E402

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
tokens = torch.randint(100, (128, 24))
prompt_lengths = torch.randint(1, 23, (128, 1))
labels = tokens.masked_fill(torch.arange(24) < prompt_lengths, -100)
dataset = [{"input_ids": ids, "labels": targets} for ids, targets in zip(tokens, labels, strict=True)]

with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
        learning_rate=1e-3,
        max_steps=12,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
