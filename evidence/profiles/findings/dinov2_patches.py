"""Shows that the patch embedding causes much of the error in DINOv2's gradient under autocast.

It is one convolution, so computing it in fp32 is cheap. The first batch of images is the one that was profiled.
"""

import torch
from transformers import AutoModelForImageClassification


def gradient(dtype, seed):
    coarse = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(seed))
    images = torch.nn.functional.interpolate(coarse, size=112, mode="bicubic")
    model.zero_grad()
    with torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        loss = model(pixel_values=images, labels=torch.tensor([0, 1])).loss
    (loss * 256).backward()
    # The true gradient of a key's bias is zero, and the mask token is unused.
    return {n: w.grad / 256 for n, w in model.named_parameters() if not n.endswith(("k_proj.bias", "mask_token"))}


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


torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", dtype=torch.float32).train()
truths = [gradient(torch.float32, seed) for seed in range(3)]
for seed, true in enumerate(truths):
    print(f"batch {seed}, bf16: {distance(gradient(torch.bfloat16, seed), true)}")
in_fp32(model.dinov2.embeddings.patch_embeddings.projection)
for seed, true in enumerate(truths):
    print(f"batch {seed}, bf16, patch embedding in fp32: {distance(gradient(torch.bfloat16, seed), true)}")
