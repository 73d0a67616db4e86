"""A workload of your own: halfcheck --workload examples/my_model.py:classifier"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from halfcheck import Workload


def classifier() -> Workload:
    model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))
    batches = [{"x": torch.randn(8, 20), "label": torch.randint(4, (8,))} for _ in range(12)]

    def loss(model: nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        return F.cross_entropy(model(batch["x"]).float(), batch["label"])

    return Workload(model, batches, loss, torch.optim.AdamW(model.parameters(), lr=1e-3))
