"""fastai fits a tabular model with the one-cycle policy and its own Adam, accumulating and clipping by callbacks."""

import numpy as np
import pandas as pd
from fastai.tabular.all import (
    Categorify,
    GradientAccumulation,
    GradientClip,
    Normalize,
    TabularDataLoaders,
    accuracy,
    set_seed,
    tabular_learner,
)

set_seed(0)
frame = pd.DataFrame(np.random.randn(1280, 4), columns=list("abcd"))
frame["kind"] = np.random.choice(list("uvwxyz"), len(frame))
frame["label"] = np.where(frame.a + frame.b > 0, "yes", "no")
loaders = TabularDataLoaders.from_df(
    frame, procs=[Categorify, Normalize], cat_names=["kind"], cont_names=list("abcd"), y_names="label", bs=16
)
learner = tabular_learner(loaders, layers=[32, 16], metrics=accuracy, cbs=[GradientAccumulation(32), GradientClip(1.0)])
learner.fit_one_cycle(1, 1e-2)
