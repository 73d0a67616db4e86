"""Fine-tune fp32 LoRA adapters on a frozen bf16 Mistral with PEFT and gradient checkpointing."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, MistralConfig, get_linear_schedule_with_warmup

seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)

config = MistralConfig(
    vocab_size=128,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
base.enable_input_require_grads()
lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
model = get_peft_model(base, lora)
model.print_trainable_parameters()

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=1, num_training_steps=steps)

model.train()
for step in range(steps):
    input_ids = torch.randint(3, 40, (6, 5)).repeat(1, 4)
    outputs = model(input_ids=input_ids, labels=input_ids)
    outputs.loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"{step=} loss={outputs.loss.item():.4f}")

model.eval()
print(model.generate(input_ids=input_ids[:1, :7], max_new_tokens=3, do_sample=False, pad_token_id=0))
