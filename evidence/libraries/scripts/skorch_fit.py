"""skorch fits a classifier, with its callbacks for clipping and for a schedule."""

import skorch
import torch
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn

torch.manual_seed(0)
x = torch.randn(320, 16)
net = skorch.NeuralNetClassifier(
    nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)),
    criterion=nn.CrossEntropyLoss,
    optimizer__momentum=0.9,
    lr=0.05,
    batch_size=16,
    max_epochs=2,
    callbacks=[GradientNormClipping(1.0), LRScheduler("StepLR", step_size=1)],
)
net.fit(x.numpy(), x[:, :4].argmax(1).numpy())
