"""Computes attention in any dtype, with the layouts, the masks and the dropout that fused kernels have."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

from halfcheck.tape import randomness

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # of a query, a key and a value


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """The settings of one call of a fused kernel."""

    heads_first: bool = False
    """The tensors are (batch, head, position, feature). Otherwise the position comes before the head."""
    starts: tuple[torch.Tensor, torch.Tensor] | None = None
    """If the tensors have no batch dimension, the bounds of the sequences among the queries and among the keys."""
    scale: float | None = None
    bias: torch.Tensor | None = None
    is_causal: bool = False
    bottom_right: bool = False
    """The last query lies at the last key. Otherwise the first query lies at the first key."""
    window: tuple[int | None, int | None] = (None, None)
    """How many keys a query sees before and after its own position. None or a negative number sets no limit."""
    softcap: float = 0.0
    alibi_slopes: torch.Tensor | None = None
    dropout: float = 0.0

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kernel: Kernel) -> torch.Tensor:
        """`kernel` makes the real call without its bias. It is needed only to learn the dropout mask."""
        tensors = [query, key, value, self._dropout_mask(query, key, value, kernel) if self.dropout else None]
        if self.starts is None and self.heads_first:
            return self._attend(self.alibi_slopes, *tensors)
        if self.starts is None:
            swapped = [None if x is None else x.transpose(1, 2) for x in tensors]
            return self._attend(self.alibi_slopes, *swapped).transpose(1, 2).contiguous()
        results = []
        queries, keys = (pairwise(starts.tolist()) for starts in self.starts)
        for index, (of_query, of_key) in enumerate(zip(queries, keys, strict=True)):
            bounds = zip(tensors, (of_query, of_key, of_key, of_query), strict=True)
            sequence = [None if x is None else x[start:end].transpose(0, 1)[None] for x, (start, end) in bounds]
            slopes = self.alibi_slopes
            if slopes is not None and slopes.dim() == 2:
                slopes = slopes[index]
            results.append(self._attend(slopes, *sequence)[0].transpose(0, 1))
        result = torch.cat(results)
        return F.pad(result, (0, 0, 0, 0, 0, len(query) - len(result)))  # rows of padding may follow the last sequence

    def _dropout_mask(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kernel: Kernel
    ) -> torch.Tensor:
        """Return which weights the kernel keeps. The mask is laid out like the result, with keys for features.

        A kernel's mask depends on the generator's state and on the shapes, but not on the values. With equal scores and
        one-hot values, each feature of the result is zero just where the weight of one key was dropped.
        """
        positions, width = self._key_positions(value), value.shape[-1]
        features = torch.arange(width, device=value.device)
        blocks = []
        for first in range(0, int(positions.max()) + 1, width):
            one_hot = torch.zeros_like(value).copy_(positions == first + features)
            with torch.no_grad(), randomness.rewinding(value.device):
                blocks.append(kernel(torch.zeros_like(query), torch.zeros_like(key), one_hot) != 0)
        return torch.cat(blocks, -1)

    def _key_positions(self, value: torch.Tensor) -> torch.Tensor:
        """Return each key's position within its sequence, in a shape that broadcasts against the values."""
        if self.starts is None and self.heads_first:
            return torch.arange(value.shape[-2], device=value.device)[:, None]
        positions = torch.arange(value.shape[-3], device=value.device)
        if self.starts is not None:
            for start, end in pairwise(self.starts[1].tolist()):
                positions[start:end] -= start
        return positions[:, None, None]

    def _attend(self, slopes: torch.Tensor | None, *tensors: torch.Tensor | None) -> torch.Tensor:
        """Compute attention on a query, a key, a value and a dropout mask, each with its heads first."""
        query, key, value, kept = tensors
        assert query is not None and key is not None and value is not None
        if (group := query.shape[-3] // key.shape[-3]) > 1:  # no fused fp32 kernel takes grouped queries
            key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
        is_fusable = kept is None and not self.softcap
        is_top_left = not self.bottom_right or query.shape[-2] == key.shape[-2]
        if is_fusable and is_top_left and self.bias is None and slopes is None and not any(map(_limits, self.window)):
            return F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal, scale=self.scale)
        bias = self._whole_bias(query, key, slopes)
        if is_fusable:
            return F.scaled_dot_product_attention(query, key, value, bias, scale=self.scale)
        # As in a fused kernel, the scores are in fp32, while the weights and the scores' gradient are in half.
        scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if self.scale is None else self.scale)
        if scores.requires_grad:
            dtype = query.dtype
            scores.register_hook(lambda gradient: gradient.to(dtype).float())
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        sees_nothing = bias.isneginf().all(-1, keepdim=True)
        weights = (scores + bias.masked_fill(sees_nothing, 0)).softmax(-1).masked_fill(sees_nothing, 0)
        if kept is not None:
            weights = weights * kept[..., : key.shape[-2]] / (1 - self.dropout)
        return weights.to(value.dtype) @ value

    def _whole_bias(self, query: torch.Tensor, key: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
        """Return all that is added to the scores. It is minus infinity for a key that a query does not see."""
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        ahead = keys - queries[:, None] - (len(keys) - len(queries) if self.bottom_right else 0)
        bias = query.new_zeros(ahead.shape)
        before, after = self.window[0], 0 if self.is_causal else self.window[1]
        if before is not None and _limits(before):
            bias.masked_fill_(ahead < -before, -torch.inf)
        if after is not None and _limits(after):
            bias.masked_fill_(ahead > after, -torch.inf)
        if slopes is not None:
            bias = bias - (slopes[..., None, None] * ahead.abs()).to(bias.dtype)
        return bias if self.bias is None else bias + self.bias


def _limits(side: int | None) -> bool:
    return side is not None and side >= 0
