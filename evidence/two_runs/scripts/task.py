"""The models, the data and the options that the training scripts in this folder share."""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn

ROWS, VOCABULARY, LONGEST, PAD = 48, 50, 12, 0
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="mlp", choices=["mlp", "relu", "wide", "cnn", "batchnorm", "lm", "lora"])
parser.add_argument("--precision", default="fp32", choices=DTYPES)
parser.add_argument("--batch", type=int, default=8, help="the rows of one step, over all ranks and micro-batches")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--optimizer", default="adamw", choices=["adamw", "sgd", "rmsprop", "adafactor", "muon"])
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--decay", type=float, default=0.01)
parser.add_argument("--beta2", type=float, default=0.999)
parser.add_argument("--clip", type=float, default=0.5)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--smoothing", type=float, default=0.0)
parser.add_argument("--init-seed", type=int, default=0, help="-1 sets none")
parser.add_argument("--data-seed", type=int, default=0)
parser.add_argument("--pad", default="longest", choices=["longest", "full"])
SEED = 1000 * int(os.environ.get("SEED", 0))


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(LONGEST, 32), nn.Embedding(VOCABULARY, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, dropout, F.gelu, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.positions(torch.arange(length)) + self.tokens(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.block(hidden, mask, is_causal=True))


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def build_model(args):
    if args.init_seed >= 0:
        torch.manual_seed(SEED + args.init_seed)
    if args.model == "lm":
        return LanguageModel(args.dropout)
    if args.model == "lora":
        return nn.Sequential(Adapted(64, 32), nn.GELU(), Adapted(32, 5))
    if args.model in ("cnn", "batchnorm"):
        norm = nn.BatchNorm2d(6) if args.model == "batchnorm" else nn.GroupNorm(2, 6)
        layers = [nn.Conv2d(1, 6, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 5)]
        return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers)
    width, activation = 2100 if args.model == "wide" else 33, nn.ReLU if args.model == "relu" else nn.GELU
    layers = [nn.Linear(64, width), activation(), nn.Dropout(args.dropout), nn.Linear(width, width), activation()]
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 5))


def build_optimizer(args, weights):
    weights = [weight for weight in weights if weight.requires_grad]
    if args.optimizer == "adamw":
        return torch.optim.AdamW(weights, args.lr, betas=(0.9, args.beta2), weight_decay=args.decay)
    if args.optimizer == "sgd":
        return torch.optim.SGD(weights, 50 * args.lr, momentum=0.9, weight_decay=args.decay)
    kind = {"rmsprop": torch.optim.RMSprop, "adafactor": torch.optim.Adafactor}.get(args.optimizer) or torch.optim.Muon
    return kind(weights, args.lr)


def warm_up(step):
    return min(1.0, (step + 1) / 12)


def dataset(args):
    """Return a list of rows, each with its targets. The language model's rows differ in length."""
    generator = torch.Generator().manual_seed(SEED)
    if args.model != "lm":
        inputs = torch.randn(ROWS, 64, generator=generator)
        return list(zip(inputs, inputs[:, :5].argmax(1), strict=True))
    lengths = torch.randint(4, LONGEST + 1, (ROWS,), generator=generator)
    texts = [torch.randint(1, VOCABULARY, (length + 1,), generator=generator) for length in lengths.tolist()]
    return [(text[:-1], text[1:]) for text in texts]


def rows_of_step(args, data, step):
    """Return the rows of one step on all ranks. Each epoch has an order of its own."""
    epoch, start = divmod(step * args.batch, len(data))
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(SEED + 100 * args.data_seed + epoch))
    return [data[index] for index in order[start : start + args.batch]]


def micro_batches(args, rows, rank=RANK):
    own = rows[rank::RANKS]
    return [collate(args, own[index :: args.accumulate]) for index in range(args.accumulate)]


def collate(args, rows):
    inputs, targets = zip(*rows, strict=True)
    if args.model != "lm":
        return torch.stack(inputs), torch.stack(targets)
    length = LONGEST if args.pad == "full" else max(map(len, inputs))
    inputs = torch.stack([F.pad(row, (0, length - len(row)), value=PAD) for row in inputs])
    return inputs, torch.stack([F.pad(row, (0, length - len(row)), value=-100) for row in targets])


def cross_entropy(args, logits, targets, reduction="mean"):
    logits = logits.float().flatten(0, -2)
    return F.cross_entropy(logits, targets.flatten(), reduction=reduction, label_smoothing=args.smoothing)
