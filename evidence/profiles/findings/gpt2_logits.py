"""Shows that rounding the logits causes most of the error in DistilGPT2's gradient under autocast.

Its logits lie far below zero, where the grid of bf16 is coarse. Computing the head in fp32 removes that error.
In fp16 the cube inside one GELU overflows, but tanh absorbs the infinity, and the gradient stays finite.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted. Most of the passengers stayed inside "
    "and drank coffee, while the crew checked the ropes."
)


def gradient(dtype):
    torch.manual_seed(0)  # Every run drops the same elements.
    model.zero_grad()
    with torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        output = model(input_ids=ids, labels=ids)
    (output.loss * 256).backward()
    if dtype == torch.float32:
        print(f"The median of each position's largest logit is {output.logits.amax(-1).median():.0f}.")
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


model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
true = gradient(torch.float32)
cubes = []
model.transformer.h[1].mlp.act.register_forward_pre_hook(lambda _, x: cubes.append(x[0].pow(3.0).abs().max().item()))
for dtype in torch.bfloat16, torch.float16:
    print(f"{dtype}: {distance(gradient(dtype), true)}; the largest cube in the second GELU is {cubes[-1]}")
in_fp32(model.lm_head)
for dtype in torch.bfloat16, torch.float16:
    print(f"{dtype}, head in fp32: {distance(gradient(dtype), true)}")
