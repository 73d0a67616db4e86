"""With `batches_per_step`, Poutyne's ClipNorm clips the running sum after each micro-batch.

That sum has not been divided by the number of examples yet. So a gradient that is below the limit is cut, and the
earlier micro-batches count for less than the later ones.
"""

import sys

import poutyne
import torch

ROWS = 4


def moves(micro_batches: int) -> list[float]:
    """Take one step. Each row pulls on a weight of its own, and the true gradient's norm is half the limit."""
    layer = torch.nn.Linear(ROWS, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = poutyne.Model(layer, torch.optim.SGD(layer.parameters(), lr=1), torch.nn.L1Loss())
    model.fit(
        torch.eye(ROWS),
        torch.ones(ROWS, 1),
        batch_size=ROWS // micro_batches,
        batches_per_step=micro_batches,
        epochs=1,
        callbacks=[poutyne.ClipNorm(layer.parameters(), max_norm=1.0)],
        dataloader_kwargs={"shuffle": False},
        verbose=False,
    )
    return [round(move, 3) for move in layer.weight.flatten().tolist()]


whole, accumulated = moves(1), moves(ROWS)
print(f"the weights move by {accumulated} with {ROWS} micro-batches, and by {whole} with one batch")
if whole == accumulated:
    sys.exit("fault not shown: accumulation changes nothing")
