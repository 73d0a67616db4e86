"""Supplies the three fused attention kernels of a GPU, and the choice among them.

Like the real ones, they round the attention weights and the gradient of the scores to the dtype of their inputs, and
keep only a seed of their dropout mask.
"""

from dataclasses import dataclass

import torch
from emulated_kernels import HALF, aten, register, register_choices, to_device, to_host

BIAS_ALIGNMENT = 8


@dataclass
class Call:
    """The arguments of one call, with tensors of the shape (batch, head, position, feature)."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    bottom_right: bool = False

    def forward(self):
        """Return the result, the logsumexp of the scores, and the seed of the mask."""
        seed = torch.randint(2**62, (), device="cpu") if self.dropout else torch.tensor(0, device="cpu")
        query, key, value = self._widened()
        scores = self._scores(query, key)
        weights = scores.softmax(-1).nan_to_num(0) * self._mask(scores, seed)
        result = (self._rounded(weights) @ value).to(self.query.dtype)
        by_position = result.transpose(1, 2).contiguous().transpose(1, 2)
        return to_device(self.query, by_position, scores.logsumexp(-1), seed)

    def backward(self, gradient, result, seed):
        """Return the gradients of the query, the key, the value and the bias."""
        gradient, result, seed = to_host(gradient.float(), result.float(), seed)
        query, key, value = self._widened()
        scores = self._scores(query, key)
        weights, mask = scores.softmax(-1).nan_to_num(0), self._mask(scores, seed)
        of_value = self._rounded(weights * mask).mT @ gradient
        of_weights = gradient @ value.mT * mask
        of_scores = self._rounded(weights * (of_weights - (gradient * result).sum(-1, keepdim=True)))
        of_query, of_key = of_scores @ key * self._scale, of_scores.mT @ query * self._scale
        of_key, of_value = (x.unflatten(1, (self.key.shape[1], -1)).sum(2) for x in (of_key, of_value))
        return to_device(self.query, *(x.to(self.query.dtype) for x in (of_query, of_key, of_value, of_scores)))

    @property
    def _scale(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _widened(self):
        tensors = to_host(self.query, self.key, self.value)
        return [x.float().repeat_interleave(self.query.shape[1] // x.shape[1], 1) for x in tensors]

    def _scores(self, query, key):
        scores = query @ key.mT * self._scale
        if self.bias is not None:
            scores += to_host(self.bias)[0]
        if self.is_causal:
            diagonal = key.shape[2] - query.shape[2] if self.bottom_right else 0
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -torch.inf)
        return scores

    def _mask(self, scores, seed):
        if not self.dropout:
            return 1.0
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
        return (draws >= self.dropout) / (1 - self.dropout)

    def _rounded(self, x):
        return x.to(self.query.dtype).float()


def require_half(query):
    if query.dtype not in HALF:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    require_half(query)
    result, logsumexp, seed = Call(query, key, value, None, dropout, is_causal, scale, bottom_right=True).forward()
    return result, logsumexp, None, None, query.shape[2], key.shape[2], seed, seed.clone(), query.new_empty(0)


def flash_backward(gradient, query, key, value, result, *rest, scale=None):
    dropout, is_causal, seed, _ = rest[-4:]
    call = Call(query, key, value, None, dropout, is_causal, scale, bottom_right=True)
    return call.backward(gradient, result, seed)[:3]


def efficient(query, key, value, bias, with_logsumexp, dropout=0.0, is_causal=False, *, scale=None):
    if bias is not None and any(stride % BIAS_ALIGNMENT for stride in bias.stride()[:-1]):
        raise RuntimeError("attn_bias is not correctly aligned")
    result, logsumexp, seed = Call(query, key, value, bias, dropout, is_causal, scale).forward()
    return result, logsumexp, seed, seed.clone()


def efficient_backward(gradient, query, key, value, bias, result, _, seed, __, dropout, wanted, *causal, scale=None):
    gradients = Call(query, key, value, bias, dropout, any(causal), scale).backward(gradient, result, seed)
    return *gradients[:3], gradients[3] if wanted[3] else None


def cudnn(query, key, value, bias, with_logsumexp, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    require_half(query)
    result, logsumexp, seed = Call(query, key, value, bias, dropout, is_causal, scale).forward()
    return result, logsumexp, None, None, query.shape[2], key.shape[2], seed, seed.clone(), None


def cudnn_backward(gradient, query, key, value, result, _, seed, __, bias, *rest, scale=None):
    dropout, is_causal = rest[-2:]
    return Call(query, key, value, bias, dropout, is_causal, scale).backward(gradient, result, seed)[:3]


def choose(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Take the first kernel that is switched on and fits the arguments."""
    switches, tensors = torch.backends.cuda, (query, key, value)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    if query.dim() == 4 and query.dtype in (*HALF, torch.float32):
        is_half, is_square = query.dtype in HALF, query.shape[2] == key.shape[2]
        if switches.flash_sdp_enabled() and is_half and mask is None and (is_square or not is_causal):
            return aten._scaled_dot_product_flash_attention(*tensors, dropout, is_causal, scale=scale)[0]
        if switches.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1]:
            bias = None if mask is None else aligned(mask, (*query.shape[:3], key.shape[2]))
            return aten._scaled_dot_product_efficient_attention(*tensors, bias, True, dropout, is_causal, scale=scale)[
                0
            ]
        if switches.cudnn_sdp_enabled() and is_half and not (mask is not None and mask.requires_grad):
            return aten._scaled_dot_product_cudnn_attention(*tensors, mask, True, dropout, is_causal, scale=scale)[0]
    if not switches.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    unfused = aten._scaled_dot_product_attention_math
    return unfused(*tensors, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def aligned(mask, shape):
    length = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, -length % BIAS_ALIGNMENT))[..., :length].expand(shape)


def install():
    register_choices({"scaled_dot_product_attention": choose})
    register(
        {
            "_scaled_dot_product_flash_attention": flash,
            "_scaled_dot_product_flash_attention_backward": flash_backward,
            "_scaled_dot_product_efficient_attention": efficient,
            "_scaled_dot_product_efficient_attention_backward": efficient_backward,
            "_scaled_dot_product_cudnn_attention": cudnn,
            "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        }
    )
