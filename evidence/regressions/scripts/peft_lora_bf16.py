"""Trains LoRA adapters at a fine-tuning rate on a Llama whose weights are bf16."""

import sys

import torch

sys.modules["kernels"] = None  # old releases of transformers fail to import beside a current one
import peft  # noqa: E402
import transformers  # noqa: E402

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
base = transformers.LlamaForCausalLM(config).bfloat16()
model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-5)

for tokens in torch.randint(100, (16, 8, 24)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
