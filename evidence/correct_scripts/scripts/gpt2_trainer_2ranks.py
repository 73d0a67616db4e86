"""Train a tiny GPT-2 on packed blocks with the Hugging Face Trainer on two ranks."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

seed, steps = map(int, sys.argv[1:3])
set_seed(seed)

stream = torch.randint(1, 5, (256 * 16,)).cumsum(0) % 64
blocks = [{"input_ids": block, "labels": block} for block in stream.split(16)]
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)

with tempfile.TemporaryDirectory() as output_dir:
    args = TrainingArguments(
        output_dir,
        use_cpu=True,
        bf16=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=seed,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or else the Trainer counts the first label of each row, which is no target
    Trainer(model=model, args=args, train_dataset=blocks).train()

torch.distributed.barrier()
torch.distributed.destroy_process_group()
