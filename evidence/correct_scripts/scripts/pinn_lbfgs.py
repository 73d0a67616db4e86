"""Solve a Poisson equation with a physics-informed network in fp32, using L-BFGS and a closure."""

import sys
from math import pi

import torch

seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)

u = torch.nn.Sequential(
    torch.nn.Linear(1, 20), torch.nn.Tanh(), torch.nn.Linear(20, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1)
)
x_inside = (2 * torch.rand(64, 1) - 1).requires_grad_()
x_boundary = torch.tensor([[-1.0], [1.0]])
lbfgs = torch.optim.LBFGS(u.parameters(), max_iter=4, history_size=10, line_search_fn="strong_wolfe")


def d(f, x):
    return torch.autograd.grad(f.sum(), x, create_graph=True)[0]


def closure():
    lbfgs.zero_grad()
    # u'' = -pi^2 sin(pi x), with u(-1) = u(1) = 0
    residual = d(d(u(x_inside), x_inside), x_inside) + pi**2 * torch.sin(pi * x_inside)
    loss = residual.pow(2).mean() + 10 * u(x_boundary).pow(2).mean()
    loss.backward()
    return loss


for n in range(steps):
    loss = lbfgs.step(closure)
    with torch.no_grad():
        error = (u(x_inside) - torch.sin(pi * x_inside)).abs().max()
    print(f"n = {n}, loss = {loss.item():.3e}, max error = {error:.3e}")
