"""Transformers' Seq2SeqTrainer teaches T5 to reverse sentences, with Adafactor."""

import tiny_text
import transformers

transformers.set_seed(0)
tokenizer = tiny_text.tokenizer()
config = transformers.T5Config(
    vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
)
model = transformers.T5ForConditionalGeneration(config)
rows = [tokenizer.encode(tiny_text.sentence()) for _ in range(256)]
transformers.Seq2SeqTrainer(
    model,
    transformers.Seq2SeqTrainingArguments(**tiny_text.TRAINING, optim="adafactor"),
    train_dataset=[{"input_ids": row, "labels": row[::-1]} for row in rows],
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
).train()
