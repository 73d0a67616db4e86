"""Shows that most of DistilBERT never moves if its weights are stored in bf16 and fine-tuned by AdamW at 2e-5.

An update of that size is less than half the spacing of bf16 for every weight above 2^-7. Weights in fp32 do move.
"""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
STEPS = 10
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted. Most of the passengers stayed inside "
    "and drank coffee, while the crew checked the ropes."
)

tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer(TEXT, return_tensors="pt").input_ids
for dtype in torch.bfloat16, torch.float32:
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_pretrained(NAME, dtype=torch.float32).train().to(dtype)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    moved = {name: torch.zeros_like(weight, dtype=torch.bool) for name, weight in start.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for step in range(STEPS):
        hidden = torch.arange(ids.shape[1]) % 6 == (3 + step) % 6
        inputs, labels = ids.masked_fill(hidden, tokenizer.mask_token_id), ids.masked_fill(~hidden, -100)
        model(input_ids=inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in model.named_parameters():
            moved[name] |= weight != start[name]
    for label, ending in ("elements", ""), ("norm gains", "norm.weight"):
        chosen = [mask for name, mask in moved.items() if name.lower().endswith(ending)]
        still = 1 - sum(mask.sum().item() for mask in chosen) / sum(mask.numel() for mask in chosen)
        print(f"{dtype}: {still:.2%} of all {label} never moved in {STEPS} steps.")
