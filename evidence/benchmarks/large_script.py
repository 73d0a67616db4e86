"""Judges a script that fine-tunes part of a frozen bf16 Llama of 1.1 billion parameters, right and with a fault.

The weights are random. The last block and the first block's query projection train, with fp32 weights under autocast,
so the backward pass runs through all the frozen ones. The fault flips 32 of the 2,048 rows of one gradient.
"""

import os
import sys
import time

import sampling

STEPS, ROWS, GIB = 2, 32, 2**30
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}


def train(faulty: bool) -> None:
    import torch
    import transformers

    def flip_rows(gradients: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        return (torch.cat([-gradients[0][:ROWS], gradients[0][ROWS:]]),)

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    last = model.model.layers[-1]
    for part in (model.model.layers[0].self_attn.q_proj, last):
        part.float().requires_grad_()
    print(f"{model.num_parameters():,} parameters, {model.num_parameters(only_trainable=True):,} of them trainable")
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    for _ in range(STEPS):
        tokens = torch.randint(config.vocab_size, (1, 32))
        with torch.autocast("cpu"):
            loss = model(tokens, labels=tokens).loss
        if faulty:  # inside the graph, as a wrong kernel would be: a hook on the tensor counts as the script's choice
            torch.autograd.graph.get_gradient_edge(last.mlp.down_proj.weight).node.register_prehook(flip_rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(name: str, due: int, *prefix: str) -> tuple[float, int]:
    start = time.monotonic()
    code, peaks = sampling.peaks([*prefix, __file__], lambda *_: "memory", TRAIN=name)
    seconds = time.monotonic() - start
    print(f"{name}: {seconds:.0f} s, {peaks['memory'] / GIB:.2f} GiB, files {peaks['files'] / GIB:.2f} GiB", flush=True)
    if code != due:
        sys.exit(f"the {name} run ended with exit code {code}, not {due}")
    return seconds, peaks["memory"]


if "TRAIN" in os.environ:
    train(os.environ["TRAIN"] == "faulty")
else:
    watch = ["-m", "halfcheck", "run", f"--steps={STEPS}"]
    plain, watched = measure("unwatched", 0), measure("watched", 0, *watch)
    print(f"watching takes {watched[0] / plain[0]:.1f}x the time and {watched[1] / plain[1]:.2f}x the memory")
    measure("faulty", 1, *watch)
