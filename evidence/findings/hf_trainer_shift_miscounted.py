"""The Trainer counts the first label of each row for GPT-2, whose loss shifts that label out.

It leaves the first label out only for a model whose `loss_type` names the causal loss. That is taken from the name of
the class, and GPT2LMHeadModel gets none. So with rows of T tokens, the gradient is (T - 1) / T of the true one.
"""

import sys
import tempfile

import torch
import transformers
from torch.nn.utils import parameters_to_vector

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONFIG = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, **NO_DROPOUT)
TOKENS = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])


def run(workaround: bool) -> float:
    """Return the gradient that one step applies, over that of the model's own mean loss."""
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(CONFIG)
    if workaround:
        model.loss_type = "ForCausalLM"
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    true = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    model.zero_grad()
    before = parameters_to_vector(model.parameters())
    with tempfile.TemporaryDirectory() as output:
        plain_step = {"max_steps": 1, "max_grad_norm": 0.0, "optim": "sgd", "learning_rate": 1.0}
        arguments = transformers.TrainingArguments(output, use_cpu=True, save_strategy="no", **plain_step)
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    return round((before.dist(parameters_to_vector(model.parameters())) / true).item(), 3)


observed = run(workaround=False)
print(f"rows of 4 tokens: applied gradient over the true one {observed}, expected 1.0")
if observed != 0.75:
    sys.exit("fault not shown: the first label of each row is not counted")
repaired = run(workaround=True)
print(f'workaround (loss_type = "ForCausalLM"): {repaired}')
assert repaired == 1.0, "the workaround failed"
