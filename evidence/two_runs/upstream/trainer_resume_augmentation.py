"""A Trainer that resumes inside an epoch fetches its first batch before it restores the random state.

A dataset that draws random numbers then gives other rows than in the unbroken run, at that step and at later ones.
The fault is in transformers 5.27.1. The report is https://github.com/huggingface/transformers/pull/46628.
"""

import argparse

import torch
import transformers


class RandomCrops(torch.utils.data.Dataset):
    def __init__(self, documents):
        self.documents = documents

    def __len__(self):
        return len(self.documents)

    def __getitem__(self, index):
        start = torch.randint(36, ()).item()
        ids = self.documents[index, start : start + 12]
        return {"input_ids": ids, "labels": ids}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", required=True, metavar="DIR", help="gets checkpoint-4, from the first epoch")
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
dataset = RandomCrops(torch.randint(100, (64, 48)))

arguments = transformers.TrainingArguments(
    options.output,
    use_cpu=True,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    max_steps=16,
    save_steps=4,
    logging_steps=1,
    disable_tqdm=True,
    report_to=[],
)
transformers.Trainer(model, arguments, train_dataset=dataset).train(resume_from_checkpoint=options.resume)
