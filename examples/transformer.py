"""Teaches a small Transformer to reverse sequences, with no learning rate and no warm-up."""

import keras
import numpy as np
from keras import layers

import tfprobopt

SYMBOLS, LENGTH, WIDTH = 10, 6, 32


class Embeddings(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = layers.Embedding(SYMBOLS, WIDTH)
        self.positions = layers.Embedding(LENGTH, WIDTH)

    def call(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return self.symbols(ids) + self.positions(keras.ops.arange(LENGTH))


ids = keras.Input((LENGTH,), dtype="int32")
hidden = layers.LayerNormalization()(Embeddings()(ids))
hidden += layers.MultiHeadAttention(2, WIDTH // 2)(hidden, hidden)
hidden += layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "relu")(hidden))
model = keras.Model(ids, layers.Dense(SYMBOLS, "softmax")(hidden))
model.compile(tfprobopt.ProbLineSearchSOAP(), "sparse_categorical_crossentropy")

x, x_test = np.random.default_rng(0).integers(SYMBOLS, size=(2, 3200, LENGTH))
model.fit(x, x[:, ::-1], epochs=4, verbose=2)

accuracy = np.mean(np.argmax(model(x_test), -1) == x_test[:, ::-1])
print(f"Test accuracy: {accuracy:.1%}")
