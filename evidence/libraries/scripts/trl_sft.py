"""TRL's SFTTrainer learns completions of uneven length."""

import datasets
import tiny_text
import transformers
import trl
from tiny_text import sentence

transformers.set_seed(0)
data = datasets.Dataset.from_list([{"prompt": sentence(), "completion": sentence()} for _ in range(256)])
trl.SFTTrainer(tiny_text.saved_llama(), args=trl.SFTConfig(**tiny_text.TRAINING), train_dataset=data).train()
