"""TabNet fits a classifier, through its sparsemax with a backward pass of its own and its ghost batch norm."""

import numpy as np
from pytorch_tabnet.tab_model import TabNetClassifier

x = np.random.default_rng(0).standard_normal((1024, 10), dtype="float32")
classifier = TabNetClassifier(n_steps=2, clip_value=1, seed=0, device_name="cpu")
classifier.fit(x, x[:, :3].argmax(1), max_epochs=2, batch_size=64, virtual_batch_size=32)
