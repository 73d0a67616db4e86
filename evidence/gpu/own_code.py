"""Trains on a GPU with a kernel, an optimizer or a compiler's backend of its own. With --wrong, that has a fault."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

from tests.fixtures.scripts import common, kernels
from tests.fixtures.scripts.own_optimizers import Lion


def backend(is_wrong: bool) -> object:
    """Return a backend that runs both graphs as they are or, if it is wrong, leaves out the derivative of GELU."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compile_graph(graph: torch.fx.GraphModule, _: object) -> object:
        for node in graph.graph.nodes:
            if is_wrong and node.target is torch.ops.aten.gelu_backward.default:
                node.target = lambda gradient, _: gradient
        graph.recompile()
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=("kernel", "optimizer", "backend"))
parser.add_argument("--wrong", action="store_true")
options = parser.parse_args()

model = common.network().cuda()
body, gain = model[:4], model[3].weight
if options.part == "optimizer":
    optimizer = Lion(model.parameters(), *(["uphill"] if options.wrong else []))
else:
    optimizer = torch.optim.AdamW(model.parameters())
if options.part == "backend":
    model = torch.compile(model, backend=backend(options.wrong))
kernels.WRONG = options.wrong
for inputs, targets in common.batches(20):
    inputs, targets = inputs.cuda(), targets.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        if options.part == "kernel":  # the wrong one is right only where it gets a gradient of 1
            loss = loss + 0.5 * kernels.fused_loss(body(inputs), gain, targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
