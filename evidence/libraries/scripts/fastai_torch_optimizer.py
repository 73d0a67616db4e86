"""fastai fits a plain torch model with the one-cycle policy and torch's AdamW, which it wraps."""

from functools import partial

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, OptimWrapper, set_seed
from fastai.callback.all import GradientAccumulation, GradientClip
from torch import nn

set_seed(0)
rows = [(x, x[:4].argmax()) for x in torch.randn(1088, 16)]
Learner(
    DataLoaders.from_dsets(rows[:1024], rows[1024:], bs=16),
    nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)),
    loss_func=CrossEntropyLossFlat(),
    opt_func=partial(OptimWrapper, opt=torch.optim.AdamW),
    cbs=[GradientAccumulation(32), GradientClip(1.0)],
).fit_one_cycle(1, 1e-2)
