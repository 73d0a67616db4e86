"""Workloads as users write them, good and bad."""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from halfcheck import Workload


def pairs():
    return [(torch.randn(4, 6), torch.randn(4, 2)) for _ in range(3)]


def squared(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def small():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2))


def from_a_loader_with_groups():
    model = small()
    data = torch.utils.data.TensorDataset(torch.randn(16, 6), torch.randn(16, 2))
    groups = [
        {"params": model[0].parameters(), "lr": 0.01},
        {"params": model[3].parameters(), "weight_decay": 0.1},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    return Workload(model, torch.utils.data.DataLoader(data, 4, shuffle=True), squared, optimizer)


def bare_tensors_as_a_tuple():
    return small(), (torch.randn(4, 6) for _ in range(5)), lambda model, x: model(x).square().mean()


def with_a_swallowed_gradient():
    # BatchNorm removes the bias before it, whose true gradient is then rounding noise.
    return Workload(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), pairs(), squared)


def too_large_for_fp16():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    nn.init.constant_(model[0].weight, 6e4)
    return Workload(model, [(torch.ones(4, 6), torch.ones(4, 2))], squared)


def returns_only_a_model():
    return small()


def raises():
    raise KeyError("no such data set")


def no_batches():
    return Workload(small(), [], squared)


def loss_per_row():
    return Workload(small(), pairs(), lambda model, batch: model(batch[0]).sum(1))


def unseeded_forward():
    return Workload(small(), pairs(), lambda model, batch: model(batch[0]).sum() * np.random.default_rng().random())


def detached_loss():
    return Workload(small(), pairs(), lambda model, batch: squared(model, batch).detach())


def with_a_backward_hook():
    model = small()
    model[2].register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))
    return Workload(model, pairs(), squared)


def tells_its_process():
    Path(f"loaded-in-{os.getpid()}").touch()
    return Workload(small(), pairs(), squared)


def exits():
    os._exit(3)


def dies_in_the_reference():
    def loss(model, batch):
        if torch.get_autocast_dtype("cpu") == torch.float16 and not torch.distributed.is_initialized():
            os._exit(3)
        return squared(model, batch)

    return Workload(small(), pairs(), loss)


def _adamw(prepare, **settings):
    model = small()
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 0.01} | settings)
    prepare(optimizer)
    return Workload(model, pairs(), squared, optimizer)


def warming_up():
    return _adamw(lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100))


def one_cycle():
    return _adamw(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 100, div_factor=1e9), lr=0)


def warming_up_by_hand():
    return _adamw(lambda optimizer: optimizer.param_groups[0].update(lr=0.0))


def rate_of_zero():
    return _adamw(id, lr=0)


def rate_too_small_to_see():
    return _adamw(id, lr=1e-30)


def fused_adamw():
    return _adamw(id, fused=True)


def a_lightning_module():
    import lightning  # here, since it takes seconds

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = small()

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch, index):
            return squared(self, batch)

        def on_before_optimizer_step(self, optimizer):
            self.layers[0].weight.grad.zero_()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return Workload(Net(), pairs(), lambda model, batch: model.training_step(batch, 0))


def fused_sgd():
    model = small()
    return Workload(model, pairs(), squared, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True))


def a_group_at_zero():
    model = small()
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[3].parameters()}]
    return Workload(model, pairs(), squared, torch.optim.AdamW(groups))


def many_weights_near_zero():
    model = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 2))
    return Workload(model, pairs(), squared, torch.optim.AdamW(model.parameters()))
