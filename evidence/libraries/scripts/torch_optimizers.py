"""Every optimizer of torch trains a small model of its own."""

import inspect

import side_by_side
import torch


def builder(kind):
    settings = {"weight_decay": 0.01} if "weight_decay" in inspect.signature(kind).parameters else {}
    if kind is torch.optim.Muon:
        return lambda weights: kind([weight for weight in weights if weight.dim() == 2], **settings)
    return lambda weights: kind(weights, lr=0.01, **settings)


kinds = [
    kind for kind in vars(torch.optim).values() if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)
]
# SparseAdam takes only sparse gradients.
side_by_side.train([builder(kind) for kind in kinds if kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)])
