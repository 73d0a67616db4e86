"""A Trainer that resumes inside a later epoch finishes that epoch in the order of the first one.

It trains on some rows twice and leaves others out. The fault is in transformers 4.57.1 with Accelerate 1.10.1.
Either transformers 5.0.0 or Accelerate 1.16.0 removes it. The reports are
https://github.com/huggingface/transformers/pull/40691 and https://github.com/huggingface/accelerate/pull/4071.
"""

import argparse
import sys

import torch

sys.modules["kernels"] = None  # old releases of transformers fail to import beside a current one
import transformers  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", required=True, metavar="DIR", help="gets checkpoint-6, from inside the second epoch")
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
tokens = torch.randint(100, (16, 12))
labels = tokens.clone()
labels[:, :2] = -100  # the prompt is not trained on
dataset = [{"input_ids": ids, "labels": targets} for ids, targets in zip(tokens, labels, strict=True)]

arguments = transformers.TrainingArguments(
    options.output,
    use_cpu=True,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    max_steps=16,
    save_steps=6,
    logging_steps=1,
    disable_tqdm=True,
    report_to=[],
)
transformers.Trainer(model, arguments, train_dataset=dataset).train(resume_from_checkpoint=options.resume)
