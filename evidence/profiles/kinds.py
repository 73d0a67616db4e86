"""Small models that each round harmfully at one line, which ends in "# dear". This script does not import halfcheck.

    python kinds.py KIND [--fixed] [--precision fp32|bf16|fp16] [--measure]

With `--fixed`, that line computes in fp32. `--measure` prints how far the first gradient really is from that of fp32.
"""

import argparse
import json

import torch
import torch.nn.functional as F
from torch import nn

KINDS = {}
WIDTH = 32


class Model(nn.Module):
    """`half` is the dtype of the dear line. `forward` draws its own batch, and returns the loss."""

    passes = 1
    has_dear_line = True

    def __init__(self, half):
        super().__init__()
        self.half_dtype = half
        self.first, self.second, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def __init_subclass__(cls):
        KINDS[cls.__name__.lower()] = cls

    def finish(self, hidden):
        scores = self.head(F.gelu(self.second(hidden))).flatten(0, -2)
        return F.cross_entropy(scores.float(), torch.randint(WIDTH, (len(scores),)))


def rates():
    return 10000 ** -(torch.arange(WIDTH / 2) / (WIDTH / 2))


def waves(angles):
    return torch.cat([angles.sin(), angles.cos()], -1).float()


class Plain(Model):
    """This one has no dear line."""

    has_dear_line = False

    def forward(self):
        return self.finish(self.first(torch.randn(64, WIDTH)))


class Transformer(Plain):
    """This one has none either, and leaves it to autocast which operators run in half precision."""

    def __init__(self, half):
        super().__init__(half)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, F.gelu, batch_first=True)

    def forward(self):
        return self.finish(self.block(self.first(torch.randn(4, 48, WIDTH))))


class Rotary(Model):
    def forward(self):
        x, positions = torch.randn(768, WIDTH), torch.arange(768.0)
        with torch.autocast("cpu", self.half_dtype, enabled=self.half_dtype != torch.float32):
            angles = (positions[:, None] @ rates()[None]).repeat(1, 2)  # dear

        def turn(y):
            return y * angles.cos() + torch.cat([-y[:, 16:], y[:, :16]], 1) * angles.sin()

        scores = turn(self.first(x)) @ turn(x).T / WIDTH**0.5
        return self.finish(scores.float().softmax(-1) @ x + x)


class Positions(Model):
    def forward(self):
        positions = torch.arange(2000, 2256).to(self.half_dtype)  # dear
        return self.finish(self.first(waves(positions.float()[:, None] * rates())))


class TimeSteps(Model):
    def forward(self):
        steps = torch.randint(1000, (64, 1))
        angles = (steps * rates()).to(self.half_dtype)  # dear
        return self.finish(self.first(waves(angles)))


class NoiseSchedule(Model):
    def forward(self):
        kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)[torch.randint(20, (64, 1))]
        kept = kept.to(self.half_dtype)  # dear
        return self.finish(self.first(20 * (1 - kept).sqrt() * torch.randn(64, WIDTH)))


class Table(Model):
    """The table is made before any optimizer exists."""

    def __init__(self, half):
        super().__init__(half)
        angles = torch.outer(torch.arange(1024.0).to(half), rates().to(half))  # dear
        self.table = torch.zeros(1024, WIDTH)
        self.table[:, 0::2], self.table[:, 1::2] = angles.sin(), angles.cos()

    def forward(self):
        return self.finish(self.first(self.table[torch.randint(1024, (64,))]))


class Buffer(Model):
    def __init__(self, half):
        super().__init__(half)
        self.waves = nn.Module()
        self.waves.register_buffer("rates", rates())
        self.waves.to(half)  # dear

    def forward(self):
        return self.finish(self.first(waves(torch.randint(4096, (64, 1)) * self.waves.rates.float())))


class Offset(Model):
    def forward(self):
        readings = (300 + torch.randn(64, WIDTH)).to(self.half_dtype)  # dear
        return self.finish(self.first(readings.float() - 300))


class Variance(Model):
    def forward(self):
        x = self.first(torch.randn(64, WIDTH)).float() + 5
        mean, square = x.mean(-1, keepdim=True), x.square().mean(-1, keepdim=True)
        variance = square.to(self.half_dtype) - mean.to(self.half_dtype) ** 2  # dear
        return self.finish((x - mean) / (variance.float().abs() + 0.05).sqrt())


class Distances(Model):
    def forward(self):
        points, centres = 2 + self.first(torch.randn(64, WIDTH)).float(), 2 + torch.randn(WIDTH, WIDTH) / 2
        norms = points.square().sum(1, keepdim=True) + centres.square().sum(1)
        with torch.autocast("cpu", self.half_dtype, enabled=self.half_dtype != torch.float32):
            products = points @ centres.T  # dear
        return self.finish((2 * products.float() - norms).softmax(-1))


class Decay(Model):
    def forward(self):
        x = torch.randn(512, WIDTH)
        logs = F.logsigmoid(self.first(x).float()).mean(-1)
        sums = logs.cumsum(0).to(self.half_dtype)  # dear
        decays = (sums.float()[:, None] - sums.float()).tril().exp().tril()
        return self.finish(decays @ x)


class Alibi(Model):
    def forward(self):
        x = torch.randn(512, WIDTH)
        scores = (self.first(x) @ x.T).float() / WIDTH**0.5
        scores = scores.to(self.half_dtype) + (0.7 * torch.arange(512)).to(self.half_dtype)  # dear
        hidden = scores.float().masked_fill(torch.ones(512, 512).triu(1).bool(), -torch.inf).softmax(-1) @ x
        return self.finish(hidden)


class Ratio(Model):
    """The log-probabilities of whole sequences nearly cancel against their old values."""

    def forward(self):
        scores = self.head(self.second(self.first(torch.randn(16, 128, WIDTH)))).float()
        logs = scores.log_softmax(-1).gather(-1, torch.randint(WIDTH, (16, 128, 1)))
        totals = logs.to(self.half_dtype).sum((1, 2))  # dear
        return F.softplus(-128 * 3.48 - totals.float()).mean()


class Complement(Model):
    def forward(self):
        scores = self.head(self.second(self.first(torch.randn(64, WIDTH)))).float() + 5
        misses = 1 - scores.to(self.half_dtype).sigmoid()  # dear
        return (torch.randn(64, WIDTH) * misses.float()).mean()


class RunningSum(Model):
    def forward(self):
        rows, total = self.first(torch.randn(400, 4, WIDTH)).float() + 1, 0
        for row in rows:
            total = total + row.to(self.half_dtype)  # dear
        return self.finish(total.float() / 400 - 0.8)


class Accumulation(Model):
    """The weights are bf16 numbers in any case. A large gradient comes first, and the later ones are added to it."""

    passes = 48

    def __init__(self, half):
        super().__init__(half)
        del self.first, self.second
        self.bfloat16().to(half)

    def forward(self):
        size = 600 if self.head.weight.grad is None else 1
        return size * self.head(1 + torch.randn(2, WIDTH).to(self.half_dtype) / 8).float().mean()


def gradients(model, dtype, scale=1.0):
    for _ in range(model.passes):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model() / model.passes
        (loss * scale).backward()
    return {name: weight.grad.float() / scale for name, weight in model.named_parameters() if weight.grad is not None}


def build(kind, half):
    torch.manual_seed(0)
    return KINDS[kind](half)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--measure", action="store_true")
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.kind, args.precision, args.fixed)))
        return
    dtype = DTYPES[args.precision]
    model = build(args.kind, torch.float32 if args.fixed else dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(8):
        gradients(model, dtype)
        optimizer.step()
        optimizer.zero_grad()


def measure(kind, precision, fixed=False, scale=1.0):
    """Return the distance from fp32 of the whole gradient, and of its worst tensor."""
    dtype = DTYPES[precision]
    found = gradients(build(kind, torch.float32 if fixed else dtype), dtype, scale)
    true = gradients(build(kind, torch.float32), torch.float32)
    errors = {name: (found[name] - true[name]).norm() for name in true}
    whole = torch.stack(list(errors.values())).norm() / torch.stack([each.norm() for each in true.values()]).norm()
    return {"whole": float(whole), "worst": max(float(errors[name] / true[name].norm()) for name in true)}


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

if __name__ == "__main__":
    main()
