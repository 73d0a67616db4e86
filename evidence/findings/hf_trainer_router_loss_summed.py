"""Under gradient accumulation, the Trainer multiplies the balancing loss of a mixture of experts.

The model divides its cross-entropy by the number of targets in the whole step, so the Trainer divides nothing.
But the model adds its routers' loss undivided. With the output layer at zero, only that loss reaches the router.
"""

import sys
import tempfile

import torch
import transformers

SMALL = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
TOKENS = torch.tensor([5, 6, 7, 8, 9])
LABELS = torch.tensor([-100, 6, 7, 8, 9])
MICRO_BATCHES = 4


def run(coefficient: float = 1.0, takes_count: bool = True) -> float:
    """Return the router's gradient for four equal micro-batches, over its true one at a coefficient of 1."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SMALL, **HEADS, output_router_logits=True, router_aux_loss_coef=coefficient)
    model = transformers.MixtralForCausalLM(config)
    torch.nn.init.zeros_(model.lm_head.weight)
    if not takes_count:
        model.accepts_loss_kwargs = False
    (router,) = (weight for name, weight in model.named_parameters() if name.endswith(".gate.weight"))
    (true,) = torch.autograd.grad(model(input_ids=TOKENS[None]).aux_loss, router)
    before = router.detach().clone()
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            max_steps=1,
            max_grad_norm=0.0,
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = [{"input_ids": TOKENS, "labels": LABELS}] * MICRO_BATCHES
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return round((before.dist(router) / true.norm()).item(), 3)


observed = run()
print(f"the router's applied gradient over the true one: {observed}, expected 1.0")
if observed != MICRO_BATCHES:
    sys.exit("fault not shown: the balancing loss is not multiplied by the number of micro-batches")
repaired = run(coefficient=1 / MICRO_BATCHES), run(takes_count=False)
print(f"workarounds (a quarter of the coefficient; accepts_loss_kwargs = False): {repaired}")
assert repaired == (1.0, 1.0), "a workaround failed"
