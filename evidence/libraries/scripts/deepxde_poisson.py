"""DeepXDE solves a Poisson equation, so the loss holds second derivatives of the network."""

import os

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import torch


def residual(x, y):
    return dde.grad.hessian(y, x) + torch.pi**2 * torch.sin(torch.pi * x)


dde.config.set_random_seed(0)
interval = dde.geometry.Interval(-1, 1)
ends = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)
data = dde.data.PDE(interval, residual, ends, num_domain=32, num_boundary=2)
model = dde.Model(data, dde.nn.FNN([1, 16, 16, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=1e-3)
model.train(iterations=40)
