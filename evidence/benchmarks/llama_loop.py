"""Trains a Llama with random weights on random tokens, with AdamW. `size.py` runs it, watched and unwatched."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
for option, default in {"width": 768, "layers": 12, "vocabulary": 6528, "rows": 1, "tokens": 128}.items():
    parser.add_argument(f"--{option}", type=int, default=default)
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--checkpointed", action="store_true")
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--wrong-rows", type=int, default=0, help="flip the sign of this many rows of one gradient")
options = parser.parse_args()


def flip_rows(gradients: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (torch.cat([-gradients[0][: options.wrong_rows], gradients[0][options.wrong_rows :]]),)


torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=options.vocabulary,
    hidden_size=options.width,
    intermediate_size=options.width * 8 // 3,
    num_hidden_layers=options.layers,
    num_attention_heads=options.width // 64,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
if options.checkpointed:
    model.activation_checkpointing_enable({"use_reentrant": False})
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
print(f"weights: {model.num_parameters()}", flush=True)
for _ in range(options.steps):
    for _ in range(options.micro_batches):
        tokens = torch.randint(options.vocabulary, (options.rows, options.tokens))
        with torch.autocast("cpu", enabled=options.autocast):
            loss = model(tokens, labels=tokens).loss / options.micro_batches
        if options.wrong_rows:  # inside the graph, as a kernel's fault is: a hook on the tensor counts as a choice
            weight = model.model.layers[-1].mlp.down_proj.weight
            torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(flip_rows)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
