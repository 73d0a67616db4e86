"""Pyro's SVI fits a variational autoencoder, making one Adam for each parameter."""

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

pyro.set_rng_seed(0)
encoder = nn.Sequential(nn.Linear(8, 16), nn.Softplus(), nn.Linear(16, 4))
decoder = nn.Sequential(nn.Linear(2, 16), nn.Softplus(), nn.Linear(16, 8))


def model(x):
    pyro.module("decoder", decoder)
    noise = pyro.param("noise", torch.tensor(1.0), constraint=pyro.distributions.constraints.positive)
    with pyro.plate("rows", len(x)):
        code = pyro.sample("code", Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("x", Normal(decoder(code), noise).to_event(1), obs=x)


def guide(x):
    pyro.module("encoder", encoder)
    mean, log_scale = encoder(x).chunk(2, dim=1)
    with pyro.plate("rows", len(x)):
        pyro.sample("code", Normal(mean, log_scale.exp()).to_event(1))


svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-2}), pyro.infer.Trace_ELBO(num_particles=2))
for batch in torch.randn(32, 16, 8):
    loss = svi.step(batch)
print("loss", loss)
