"""PyTorch Forecasting fits a Temporal Fusion Transformer to noisy waves, with a quantile loss."""

import lightning
import numpy as np
import pandas as pd
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

lightning.seed_everything(0)
frame = pd.DataFrame(
    [
        {"series": f"s{series}", "time": time, "value": np.sin(time / 3 + series) + np.random.randn() / 10}
        for series in range(4)
        for time in range(140)
    ]
)
data = TimeSeriesDataSet(
    frame,
    time_idx="time",
    target="value",
    group_ids=["series"],
    max_encoder_length=8,
    max_prediction_length=3,
    static_categoricals=["series"],
    time_varying_unknown_reals=["value"],
    add_relative_time_idx=True,
)
model = TemporalFusionTransformer.from_dataset(data, hidden_size=8, attention_head_size=2, hidden_continuous_size=4)
trainer = lightning.Trainer(
    accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=0.1, max_steps=30, enable_progress_bar=False
)
trainer.fit(model, data.to_dataloader(train=True, batch_size=8))
