"""A PyTorch Geometric attention network classifies graphs, on batches from the library's data module for Lightning."""

import lightning
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GAT, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = GAT(8, 16, num_layers=2, out_channels=3, heads=2, dropout=0.1)

    def training_step(self, graphs):
        scores = global_mean_pool(self.network(graphs.x, graphs.edge_index), graphs.batch)
        return torch.nn.functional.cross_entropy(scores, graphs.y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
nodes = [torch.randn(6 + index % 7, 8) for index in range(256)]
graphs = [Data(x, erdos_renyi_graph(len(x), 0.4), y=x.mean(0)[:3].argmax()) for x in nodes]
trainer = lightning.Trainer(
    accelerator="cpu", precision="bf16-mixed", gradient_clip_val=1.0, max_epochs=1, enable_progress_bar=False
)
trainer.fit(Classifier(), LightningDataset(graphs, batch_size=8))
