"""A pipeline that is written by hand, with send and receive, and with an embedding that is tied to the head."""

import common
import torch
import torch.distributed as dist
from common import LENGTH, WIDTH
from model import Gpt, loss_of

MICRO_BATCHES = 4
options = common.start(schedule="gpipe", clip=False)
fault = options.fault
mesh = common.mesh_of(dp=options.replicas, pp=-1)
pp, dp, rank = mesh.get_group("pp"), mesh.get_group("dp"), dist.get_rank()
is_first, is_last = pp.rank() == 0, pp.rank() == pp.size() - 1
ends = dist.new_subgroups_by_enumeration([[row[0], row[-1]] for row in mesh.mesh.tolist()])[0]

model = Gpt(blocks=pp.size())
model.head.weight.data = model.embedding.weight.data.mul_(0.2).clone()
tied = model.embedding.weight if is_first else model.head.weight if is_last else None
weights = list(model.cut_to(pp.rank(), pp.size()).parameters())
optimizer = torch.optim.AdamW(weights, 1e-2)
scaler = torch.amp.GradScaler("cpu", 1024, enabled=options.dtype == "fp16")
scaler.scale(torch.ones(()))  # a stage without a loss would never set its scaler up
waiting, sends = [], []


def received(source):
    tensor = torch.empty(1, LENGTH, WIDTH)
    dist.recv(tensor, source)
    return tensor


def forward(tokens, targets):
    x = tokens if is_first else received(rank - 1).requires_grad_()
    with common.autocast(options):
        y = model(x)
    if is_last:
        y = loss_of(y, targets) / (1 if fault == "last_stage_divides" else MICRO_BATCHES)
    else:
        sends.append(dist.isend(y.detach(), rank + 1))
    waiting.append((x, y))


def backward():
    x, y = waiting.pop(-1 if fault == "wrong_micro_batch" and is_first else 0)
    if is_last:
        scaler.scale(y).backward()
    else:
        y.backward(received(rank + 1))
    if not is_first:
        sends.append(dist.isend(x.grad, rank - 1))


for tokens, targets in common.batches(dp.rank(), dp.size()):
    ahead = MICRO_BATCHES if options.schedule == "gpipe" else pp.size() - pp.rank()
    for micro_batch in zip(tokens.chunk(MICRO_BATCHES), targets.chunk(MICRO_BATCHES), strict=True):
        forward(*micro_batch)
        if len(waiting) == ahead:
            backward()
    while waiting:
        backward()
    while sends:
        sends.pop().wait()
    if fault == "last_stage_divides" and is_last:
        torch._foreach_div_([x.grad for x in weights], MICRO_BATCHES)
    if tied is not None and fault != "tie_not_summed":
        common.reduce_gradients([tied], ends, 2 if fault == "tie_averaged" else 1)
    if dp.size() > 1:
        common.reduce_gradients(weights, dp, dp.size())
    if scaler.is_enabled() and fault != "own_overflow":
        weights[0].grad += common.summed(sum(x.grad.sum() for x in weights) * 0, pp)  # a NaN on any stage reaches all
    scaler.unscale_(optimizer)
    if options.clip:
        counted = [x for x in weights if x is not tied or is_first or fault == "tie_counted_twice"]
        square = sum(x.grad.square().sum() for x in counted)
        norm = (square if fault == "own_norm" else common.summed(square, pp)).sqrt()
        torch.nn.utils.clip_grads_with_norm_(weights, 0.1, norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
