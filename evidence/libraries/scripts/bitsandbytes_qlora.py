"""QLoRA: adapters are trained on a language model with 4-bit weights, by 8-bit AdamW."""

import peft
import tiny_text
import torch
import transformers

transformers.set_seed(0)
tokenizer = tiny_text.tokenizer()
in_4_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
base = transformers.AutoModelForCausalLM.from_pretrained(tiny_text.saved_llama(), quantization_config=in_4_bits)
adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=128, target_modules="all-linear")  # large enough for 8-bit state
settings = tiny_text.TRAINING | {"use_cpu": not torch.cuda.is_available(), "dataloader_pin_memory": False}
transformers.Trainer(
    peft.get_peft_model(peft.prepare_model_for_kbit_training(base), adapters),
    transformers.TrainingArguments(**settings, optim="adamw_bnb_8bit", weight_decay=0.01),
    train_dataset=[tokenizer(tiny_text.sentence()) for _ in range(256)],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()
