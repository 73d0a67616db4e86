"""Sentence Transformers' trainer learns from scored pairs with CoSENTLoss."""

import random

import datasets
import tiny_text
import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from tiny_text import sentence

transformers.set_seed(0)
model = SentenceTransformer(tiny_text.saved_bert(), device="cpu")
data = datasets.Dataset.from_list(
    [{"first": sentence(), "second": sentence(), "score": random.random()} for _ in range(256)]
)
args = SentenceTransformerTrainingArguments(**tiny_text.TRAINING)
SentenceTransformerTrainer(model, args, train_dataset=data, loss=CoSENTLoss(model)).train()
