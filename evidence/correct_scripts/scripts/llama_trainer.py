"""Instruction-tune a tiny Llama with the Trainer on answers of unequal length, evaluating and saving as it goes."""

import random
import sys
import tempfile

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def example():
    prompt = [random.randrange(3, 64) for _ in range(random.randint(2, 12))]
    answer = [*sorted(prompt), 2]
    return {"input_ids": [1, *prompt, *answer], "labels": [-100] * (len(prompt) + 1) + answer}


def collate(rows):
    ids = pad_sequence([torch.tensor(r["input_ids"]) for r in rows], batch_first=True)
    labels = pad_sequence([torch.tensor(r["labels"]) for r in rows], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


seed, steps = map(int, sys.argv[1:3])
transformers.set_seed(seed)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=80, num_hidden_layers=2, num_attention_heads=4, pad_token_id=0
)

with tempfile.TemporaryDirectory() as tmp:
    trainer = transformers.Trainer(
        model=transformers.LlamaForCausalLM(config),
        args=transformers.TrainingArguments(
            output_dir=tmp,
            use_cpu=True,
            bf16=True,
            seed=seed,
            max_steps=steps,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            learning_rate=2e-3,
            lr_scheduler_type="cosine",
            warmup_steps=2,
            weight_decay=0.01,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=5,
            save_total_limit=1,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=[example() for _ in range(120)],
        eval_dataset=[example() for _ in range(8)],
        data_collator=collate,
    )
    trainer.train()
