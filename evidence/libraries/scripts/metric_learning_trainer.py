"""PyTorch Metric Learning's trainer fits a trunk and an embedder to mined pairs, with an optimizer for each."""

import numpy as np
import torch
from pytorch_metric_learning import losses, miners, samplers, trainers
from torch import nn

np.random.seed(0)
torch.manual_seed(0)
x = torch.randn(1024, 16)
labels = x[:, :4].argmax(1)
models = {"trunk": nn.Sequential(nn.Linear(16, 32), nn.ReLU()), "embedder": nn.Linear(32, 8)}
trainers.MetricLossOnly(
    models=models,
    optimizers={f"{name}_optimizer": torch.optim.Adam(model.parameters(), lr=1e-3) for name, model in models.items()},
    batch_size=32,
    loss_funcs={"metric_loss": losses.MultiSimilarityLoss()},
    mining_funcs={"tuple_miner": miners.MultiSimilarityMiner()},
    dataset=torch.utils.data.TensorDataset(x, labels),
    sampler=samplers.MPerClassSampler(labels, m=8, length_before_new_iter=len(x)),
    dataloader_num_workers=0,
).train(num_epochs=1)
