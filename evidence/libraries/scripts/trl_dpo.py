"""TRL's DPOTrainer learns from pairs of completions, against a frozen copy of the model."""

import datasets
import tiny_text
import transformers
import trl
from tiny_text import sentence

transformers.set_seed(0)
data = datasets.Dataset.from_list(
    [{"prompt": sentence(), "chosen": sentence(), "rejected": sentence()} for _ in range(256)]
)
trl.DPOTrainer(tiny_text.saved_llama(), args=trl.DPOConfig(**tiny_text.TRAINING), train_dataset=data).train()
