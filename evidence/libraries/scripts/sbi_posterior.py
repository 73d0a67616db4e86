"""sbi fits a normalizing flow to the posterior of a Gaussian simulator."""

import torch
from sbi.inference import NPE
from sbi.neural_nets import posterior_nn
from sbi.utils import BoxUniform

torch.manual_seed(0)
prior = BoxUniform(-torch.ones(2), torch.ones(2))
theta = prior.sample((640,))
inference = NPE(prior, density_estimator=posterior_nn("maf", hidden_features=16, num_transforms=2))
inference.append_simulations(theta, theta + torch.randn_like(theta) / 10)
inference.train(training_batch_size=32, max_num_epochs=2)
