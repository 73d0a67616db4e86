"""These small models make a GPU dispatch the kernels that their full-sized kinds do. Each makes its own batches."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, CLASSES, ROWS, LENGTH = 16, 2, 10, 4, 12


def tokens(device: torch.device) -> torch.Tensor:
    return torch.randint(CLASSES, (ROWS, LENGTH), device=device)


class Gpt(nn.Module):
    """A block of nanoGPT has causal attention with dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.embedding, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def attend(self, qkv: torch.Tensor) -> torch.Tensor:
        query, key, value = qkv.transpose(1, 3).unbind(2)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, is_causal=True).transpose(1, 2)

    def forward(self, device: torch.device) -> torch.Tensor:
        x = self.embedding(tokens(device))
        x = x + self.attend(self.first(self.norm(x)).view(ROWS, LENGTH, 3, HEADS, -1)).flatten(2)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens(device).flatten())


class FlashGpt(Gpt):
    """The same block calls flash-attn, on whole rows and on sequences of several lengths."""

    def attend(self, qkv: torch.Tensor) -> torch.Tensor:
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        whole = flash_attn_func(*qkv.unbind(2), dropout_p=0.2, causal=True)
        starts = torch.tensor([0, 5, 2 * LENGTH, ROWS * LENGTH], dtype=torch.int32, device=qkv.device)
        lengths = (starts, starts, 2 * LENGTH, 2 * LENGTH)
        packed = flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), *lengths, dropout_p=0.2, causal=True)
        return whole + packed.view_as(whole)


class Bert(nn.Module):
    """torch's encoder layer has its default dropout and padded rows. Its loss takes a softmax of half logits."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, activation="gelu", batch_first=True)

    def forward(self, device: torch.device) -> torch.Tensor:
        padding = torch.arange(LENGTH, device=device) >= torch.randint(2, LENGTH, (ROWS, 1), device=device)
        logits = self.head(self.layer(self.first(tokens(device)), src_key_padding_mask=padding))
        return F.nll_loss(F.log_softmax(logits, -1).flatten(0, 1), tokens(device).flatten())


class ResNet(nn.Module):
    """A residual block has convolutions and batch norms on tensors whose channels come last."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, bias=False)
        self.stem = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Linear(8, CLASSES)
        self.to(memory_format=torch.channels_last)

    def forward(self, device: torch.device) -> torch.Tensor:
        x = self.stem(self.first(torch.randn(ROWS, 3, 8, 8, device=device).to(memory_format=torch.channels_last)))
        return F.cross_entropy(self.head(F.relu(x + self.block(x)).mean((2, 3))), tokens(device)[:, 0])


class Lstm(nn.Module):
    """Two recurrent layers read a short sequence."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.first = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, device: torch.device) -> torch.Tensor:
        states, _ = self.first(torch.randn(ROWS, 3, WIDTH, device=device))
        return F.cross_entropy(self.head(states[:, -1]), tokens(device)[:, 0])


class UNet(nn.Module):
    """A diffusion model has group norms, cross-attention and upsampling, under activation checkpointing."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, WIDTH, 3, stride=2, padding=1), nn.GroupNorm(2, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, bias=False)
        self.last = nn.Conv2d(WIDTH, 2, 1)

    def block(self, x: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        pixels = F.silu(self.norm(x)).flatten(2).mT
        return x + self.attention(pixels, text, text, need_weights=False)[0].mT.reshape(x.shape)

    def forward(self, device: torch.device) -> torch.Tensor:
        noise, text = torch.randn(2, 2, 6, 6, device=device), torch.randn(2, 5, WIDTH, device=device)
        x = checkpoint(self.block, self.first(noise), text, use_reentrant=False)
        return F.mse_loss(self.last(F.interpolate(x, scale_factor=2)), noise)


def halve_gradient(weight: torch.Tensor) -> object:
    """Halve a weight's gradient out of halfcheck's sight, as a faulty kernel would. The caller must keep the result."""
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda gradients: (gradients[0] / 2,))
    return node
