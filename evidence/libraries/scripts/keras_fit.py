"""Keras fits a small convolutional network on its torch backend, in mixed bf16, with its own AdamW."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_bfloat16")
x = np.random.randn(512, 8, 8, 3).astype("float32")
model = keras.Sequential(
    [
        keras.Input((8, 8, 3)),
        layers.Conv2D(8, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dropout(0.1),
        layers.Dense(3, activation="softmax", dtype="float32"),
    ]
)
model.compile(
    keras.optimizers.AdamW(1e-3, global_clipnorm=1.0), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
model.fit(x, x.mean((1, 2)).argmax(1), batch_size=16, verbose=2)
