"""Times a GPT-2 of some size, watched and unwatched, over the same steps. Give its width and its depth."""

import os
import sys
import time
from contextlib import suppress

import psutil

STEPS = 4


def train(width: int, depth: int) -> None:
    import torch
    import transformers

    sizes = {"vocab_size": 8192, "n_positions": 256, "n_embd": width, "n_layer": depth, "n_head": width // 64}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    print(f"{model.num_parameters():,} parameters", flush=True)
    for _ in range(STEPS):
        tokens = torch.randint(8192, (2, 256))
        with torch.autocast("cpu"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def measure(*prefix: str) -> tuple[float, int]:
    """Return the time of a run, and the peak of the resident memory of all of its processes."""
    start, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *prefix, __file__, *sys.argv[1:]], env=os.environ | {"TRAIN": "1"})
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"the run ended with exit code {process.returncode}")
    return time.monotonic() - start, peak


if "TRAIN" in os.environ:
    train(*map(int, sys.argv[1:] or (512, 6)))
else:
    runs = {"unwatched": measure(), "watched": measure("-m", "halfcheck", "run", f"--steps={STEPS}")}
    for name, (seconds, peak) in runs.items():
        print(f"{name}: {seconds:.1f} s ({seconds / runs['unwatched'][0]:.1f}x), {peak / 2**30:.2f} GiB")
