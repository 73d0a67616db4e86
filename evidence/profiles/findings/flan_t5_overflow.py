"""Shows that Flan-T5 overflows fp16 under autocast in the forward pass, where no loss scale helps.

The output projections of its feed-forward layers exceed 65504. With those in fp32, the gradient is finite.
"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted. Most of the passengers stayed inside "
    "and drank coffee, while the crew checked the ropes."
)


def gradient(dtype):
    torch.manual_seed(0)  # Every run drops the same elements.
    model.zero_grad()
    with torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        loss = model(input_ids=first, labels=second).loss
    (loss * 256).backward()
    print(f"{dtype}: the loss is {loss.item():.4f}.")
    return {name: weight.grad / 256 for name, weight in model.named_parameters()}


def distance(found, true):
    """Returns the relative distance of the whole gradient and of its worst tensor, in words."""
    errors = {name: (found[name] - true[name]).norm() for name in true}
    whole = torch.stack(list(errors.values())).norm() / torch.stack([g.norm() for g in true.values()]).norm()
    worst = max(true, key=lambda name: errors[name] / true[name].norm())
    return f"{whole:.2%} whole, {errors[worst] / true[worst].norm():.2%} in {worst}"


def in_fp32(layer):
    """Makes a layer compute in fp32 under autocast."""
    forward = torch.autocast("cpu", enabled=False)(layer.forward)
    layer.forward = lambda x: forward(x.float())


model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).train()
tokenizer = AutoTokenizer.from_pretrained(NAME)
first, second = (tokenizer(part, return_tensors="pt").input_ids for part in TEXT.split(". "))
projections = {name: layer for name, layer in model.named_modules() if name.endswith(".wo")}
peaks = {}
for name, layer in projections.items():
    layer.register_forward_hook(lambda _, inputs, output, name=name: peaks.update({name: output.abs().max().item()}))
true = gradient(torch.float32)
print(f"  The largest output is {max(peaks.values()):.0f}, in {max(peaks, key=peaks.get)}.")
print(f"  {distance(gradient(torch.bfloat16), true)}")
found = gradient(torch.float16)
print(f"  {sum(not g.isfinite().all() for g in found.values())} of {len(found)} gradients are not finite.")
for layer in projections.values():
    in_fp32(layer)
print(f"  With the projections in fp32: {distance(gradient(torch.float16), true)}")
