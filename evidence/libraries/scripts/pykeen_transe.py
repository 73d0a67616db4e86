"""PyKEEN trains TransE in sub-batches, and normalizes the embeddings after each step."""

import numpy as np
import torch
from pykeen.models import TransE
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import TriplesFactory

triples = TriplesFactory.from_labeled_triples(np.random.default_rng(0).integers([40, 5, 40], size=(600, 3)).astype(str))
model = TransE(triples_factory=triples, embedding_dim=16, random_seed=0)
loop = SLCWATrainingLoop(
    model=model, triples_factory=triples, optimizer=torch.optim.Adam(model.get_grad_params(), lr=1e-2)
)
losses = loop.train(triples, num_epochs=2, batch_size=32, sub_batch_size=16, use_tqdm=False)
print("losses", losses)
