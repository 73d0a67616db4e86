"""Expert parallelism by hand: an all-to-all takes each token to its expert, and another brings the result back."""

import common
import torch
import torch.distributed as dist
from common import WIDTH
from model import Gpt, loss_of
from torch import nn

EXPERTS = 4
options = common.start(one_seed=False, hook=False)
fault = options.fault
mesh = common.mesh_of(dp=options.replicas, ep=-1, alone=1)
ep, dp, ranks = mesh.get_group("ep"), mesh.get_group("dp"), dist.get_world_size()


def routed(x, received, sent):
    result = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group=ep)
    return result


def routed_back(x, received, sent):
    result = routed(x, sent, received)
    return result.flip(0) if fault == "wrong_order" else result


route = common.exchange("Route", routed, routed_back)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        experts = [nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(EXPERTS)]
        count = EXPERTS // ep.size()
        self.experts = nn.ModuleList(experts[0 if options.one_seed else count * ep.rank() :][:count])

    def forward(self, x):
        rows = x.flatten(0, 1)
        share, chosen = self.router(rows).float().softmax(-1).max(-1)
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=EXPERTS)
        arriving = routed(counts, *[[len(self.experts)] * ep.size()] * 2)
        sent, received = (each.view(ep.size(), -1).sum(1).tolist() for each in (counts, arriving))
        groups = route(rows[order], received, sent).split(arriving.tolist())
        results = torch.cat([self.experts[index % len(self.experts)](group) for index, group in enumerate(groups)])
        return (route(results, sent, received)[order.argsort()] * share[:, None]).view_as(x)


model = Gpt()
for block in model.blocks.values():
    block.mlp = Mixture()
experts = [weight for name, weight in model.named_parameters() if "experts" in name]
shared = [weight for name, weight in model.named_parameters() if "experts" not in name]
if fault == "router_not_reduced":
    shared = [weight for weight in shared if weight is not model.blocks["1"].mlp.router.weight]
divisor = dp.size() if fault == "experts_not_divided" or options.hook else ranks
for weight in experts if options.hook else ():
    weight.register_hook(lambda gradient: gradient / ep.size())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for tokens, targets in common.batches(dist.get_rank(), ranks):
    with common.autocast(options):
        loss = loss_of(model(tokens), targets)
    loss.backward()
    common.reduce_gradients(shared, dist.group.WORLD, ranks)
    common.reduce_gradients(experts, mesh.get_group("alone") if fault == "experts_not_reduced" else dp, divisor)
    optimizer.step()
    optimizer.zero_grad()
