"""Workloads that bring an optimizer for which the judge has no rule."""

import torch
from torch import nn

from halfcheck import Workload


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, *, beta, jitter=0.0):
        super().__init__(params, {"lr": lr})
        self.beta, self.jitter = beta, jitter

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    state = self.state[weight]
                    if not state:
                        state["average"] = torch.zeros_like(weight)
                    weight.add_(state["average"].lerp(weight.grad, 0.1).sign(), alpha=-group["lr"])
                    if self.jitter:
                        weight.add_(torch.randn_like(weight), alpha=self.jitter * group["lr"])
                    state["average"].lerp_(weight.grad, 1 - self.beta)
        return loss


def _with(optimizer):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    batches = [(torch.randn(6, 8), torch.randn(6, 4)) for _ in range(8)]
    return Workload(model, batches, lambda net, x: (net(x[0]).float() - x[1].float()).square().mean(), optimizer(model))


def lion():
    return _with(lambda model: Lion(model.parameters(), beta=0.99))


def noisy_lion():
    return _with(lambda model: Lion(model.parameters(), beta=0.99, jitter=0.05))


def nadam():
    return _with(lambda x: torch.optim.NAdam([{"params": x[0].parameters(), "lr": 0.1}, {"params": x[2].parameters()}]))


def adafactor():
    return _with(lambda model: torch.optim.Adafactor(model.parameters()))


def lbfgs():
    return _with(lambda model: torch.optim.LBFGS(model.parameters()))
