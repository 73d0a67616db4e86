"""GPyTorch fits a variational Gaussian process on learned features, in the loop of its tutorial."""

import gpytorch
import torch
from torch import nn


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, posterior))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
features = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
process, likelihood = Process(torch.randn(8, 2)), gpytorch.likelihoods.GaussianLikelihood()
optimizer = torch.optim.Adam(nn.ModuleList([features, process, likelihood]).parameters(), lr=1e-2)
bound = gpytorch.mlls.VariationalELBO(likelihood, process, num_data=32 * 32)
for x in torch.randn(32, 32, 4):
    optimizer.zero_grad()
    loss = -bound(process(features(x)), x.sum(1).sin())
    loss.backward()
    optimizer.step()
print("loss", loss.item())
