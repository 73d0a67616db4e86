"""PEFT's DoRA adapters are trained on a frozen language model, with activation checkpointing."""

import peft
import tiny_text
import transformers

transformers.set_seed(0)
tokenizer = tiny_text.tokenizer()
base = transformers.AutoModelForCausalLM.from_pretrained(tiny_text.saved_llama())
adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, use_dora=True, target_modules="all-linear")
transformers.Trainer(
    peft.get_peft_model(base, adapters),
    transformers.TrainingArguments(**tiny_text.TRAINING, gradient_checkpointing=True),
    train_dataset=[tokenizer(tiny_text.sentence()) for _ in range(256)],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()
