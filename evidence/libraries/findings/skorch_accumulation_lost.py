"""With Accelerate's gradient accumulation, skorch applies only the last micro-batch of each step.

skorch clears the gradients before each batch. Accelerate ignores that call except on a step's last micro-batch, where
it wipes out the earlier ones.
"""

import sys

import torch
from accelerate import Accelerator
from skorch import NeuralNetRegressor
from skorch.hf import AccelerateMixin

ROWS = 3


class Regressor(AccelerateMixin, NeuralNetRegressor):
    pass


class ClearingAfterTheStep(Regressor):
    def train_step(self, batch, **fit_params):
        with self.accelerator.accumulate(self.module_):
            step = self.train_step_single(batch, **fit_params)
            self.optimizer_.step()
            self.optimizer_.zero_grad()
        return step


def rows_that_count(kind: type) -> list[bool]:
    """Take one step of one row for each micro-batch. Each row has a weight of its own, which only it can move."""
    layer = torch.nn.Linear(ROWS, 1, bias=False)
    before = layer.weight.detach().clone()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ROWS)
    net = kind(layer, accelerator=accelerator, batch_size=1, max_epochs=1, train_split=None, verbose=0)
    net.fit(torch.eye(ROWS), torch.full((ROWS, 1), 5.0))
    return (net.module_.weight != before).flatten().tolist()


observed = rows_that_count(Regressor)
print(f"rows that reach the weights: {observed}, expected all")
if observed != [False, False, True]:
    sys.exit("fault not shown: the earlier micro-batches are not lost")
repaired = rows_that_count(ClearingAfterTheStep)
print(f"workaround (a train_step that clears after the step): {repaired}")
assert all(repaired), "the workaround failed"
