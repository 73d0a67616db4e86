"""TRL's GRPOTrainer samples groups of completions and learns from their rewards, with a KL term."""

import datasets
import tiny_text
import transformers
import trl


def early_words(completions, **_):
    return [sum(word in tiny_text.WORDS[:30] for word in text.split()) / 8 for text in completions]


transformers.set_seed(0)
data = datasets.Dataset.from_list([{"prompt": tiny_text.sentence()} for _ in range(128)])
config = trl.GRPOConfig(**tiny_text.TRAINING, num_generations=4, max_completion_length=8, beta=0.04)
trl.GRPOTrainer(tiny_text.saved_llama(), reward_funcs=early_words, args=config, train_dataset=data).train()
