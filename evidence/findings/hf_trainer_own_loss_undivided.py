"""Under gradient accumulation, the Trainer does not divide a mean loss from a subclass's compute_loss.

Whether it divides depends on the model's forward taking **kwargs, although the model no longer computes the
loss. The true gradient is 1 for each of four micro-batches.
"""

import sys
import tempfile

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, labels=None, **kwargs):  # as in the models of transformers
        return self.weight * x


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (model(inputs["x"]) - inputs["labels"]).mean()


class Declared(OwnLoss):
    loss_is_scaled_for_ga = False


def run(trainer_class: type[transformers.Trainer]) -> float:
    """Return the gradient that one step applies."""
    model = Model()
    dataset = [{"x": 1.0, "labels": 0.0}] * 4
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=4,
            max_steps=1,
            max_grad_norm=0.0,
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trainer_class(model, arguments, train_dataset=dataset)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return -model.weight.item()


observed = run(OwnLoss)
print(f"applied gradient {observed}, expected 1.0")
if observed != 4.0:
    sys.exit("fault not shown: the gradient is not multiplied by the number of micro-batches")
repaired = run(Declared)
print(f"workaround (loss_is_scaled_for_ga = False): {repaired}")
assert repaired == 1.0, "the workaround failed"
