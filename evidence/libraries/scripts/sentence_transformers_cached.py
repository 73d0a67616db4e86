"""Sentence Transformers' trainer accumulates a loss that caches gradients and embeds again in a hook."""

import datasets
import tiny_text
import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from tiny_text import sentence

transformers.set_seed(0)
model = SentenceTransformer(tiny_text.saved_bert(), device="cpu")
data = datasets.Dataset.from_list([{"anchor": sentence(), "positive": sentence()} for _ in range(512)])
args = SentenceTransformerTrainingArguments(**tiny_text.TRAINING | {"per_device_train_batch_size": 8})
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss).train()
