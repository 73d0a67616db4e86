"""TRL's KTOTrainer learns from completions that are marked good or bad."""

import datasets
import tiny_text
import transformers
import trl
from tiny_text import sentence

transformers.set_seed(0)
data = datasets.Dataset.from_list(
    [{"prompt": sentence(), "completion": sentence(), "label": row % 2 == 0} for row in range(256)]
)
trl.KTOTrainer(tiny_text.saved_llama(), args=trl.KTOConfig(**tiny_text.TRAINING), train_dataset=data).train()
