"""Every optimizer of timm trains a small model of its own."""
# ruff: noqa: E402

import sys
from functools import partial
from unittest import mock

import side_by_side
import torch

# Importing timm imports its models and data, which need these. Its optimizers do not.
for name in ("timm.models", "timm.layers", "timm.data"):
    sys.modules[name] = mock.MagicMock()

from timm.optim import create_optimizer_v2, list_optimizers

names = list_optimizers(exclude_filters=["fused*", "bnb*"])
if side_by_side.DEVICE == "cuda" and not torch.version.cuda:
    names.remove("adahessian")  # an emulated GPU cannot make the generator that it needs
side_by_side.train([partial(create_optimizer_v2, opt=name, lr=0.01, weight_decay=0.01) for name in names])
