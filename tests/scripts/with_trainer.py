"""Trains a Llama on padded rows with Hugging Face's Trainer.

The word `lora` adds PEFT and checkpointing. With `own`, the loss is the script's, and if wrong it ignores the count.
With `ignored`, the model does. With `experts`, the model is a Mixtral that adds its routers' loss.
"""

import tempfile

import torch
import transformers
from common import WORDS, WRONG


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits, targets = model(inputs["input_ids"]).logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
        return total / (targets >= 0).sum() if WRONG else total / num_items_in_batch * self.args.world_size


sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
if "experts" in WORDS:
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=4, output_router_logits=True, use_cache=False)
    model = transformers.MixtralForCausalLM(config)
if "ignored" in WORDS:
    stock = model.loss_function
    model.loss_function = lambda *args, num_items_in_batch=None, **kwargs: stock(*args, **kwargs)
if "lora" in WORDS:
    import peft

    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(model.bfloat16(), adapters)
tokens = torch.randint(64, (256, 12))
labels = tokens.where(torch.arange(12) < torch.randint(3, 12, (256, 1)), -100)
rows = [{"input_ids": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]
with tempfile.TemporaryDirectory(dir=".") as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        gradient_checkpointing="lora" in WORDS,
        label_names=["labels"],
        disable_tqdm=True,
        report_to=[],
    )
    (OwnLoss if "own" in WORDS else transformers.Trainer)(model, arguments, train_dataset=rows).train()  # here
