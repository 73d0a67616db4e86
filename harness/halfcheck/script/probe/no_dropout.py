"""Carries out `--no-dropout`, by replacing torch's functions for dropout. TorchScript can compile the replacements."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

NO_DROPOUT = "HALFCHECK_RUN_NO_DROPOUT"
FUNCTIONAL = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")

_attention = F.scaled_dot_product_attention
_create_recurrent_layer = nn.RNNBase.__init__


def apply() -> None:
    if not os.environ.get(NO_DROPOUT):
        return
    for name in FUNCTIONAL:
        setattr(F, name, _functional_dropout)
    torch.dropout = _dropout
    F.scaled_dot_product_attention = _attention_without_dropout
    nn.RNNBase.__init__ = _create_without_dropout  # type: ignore[method-assign]


def _functional_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return input


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return input


def _attention_without_dropout(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return _attention(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)


def _create_without_dropout(self: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
    _create_recurrent_layer(self, *args, **kwargs)
    self.dropout = 0.0
