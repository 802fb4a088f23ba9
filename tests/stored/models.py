"""The models and data of the stored files, apart from those in `subjects`."""

import keras
import numpy as np
from keras import layers

import tfprobopt

VOCABULARY_SIZE, WIDTH, SEQUENCE_LENGTH = 50, 8, 4


class TiedHead(keras.Layer):
    """Computes logits from another layer's embedding table."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, inputs):
        return keras.ops.matmul(inputs, keras.ops.transpose(self.table))


def build_tied_model():
    tokens = keras.Input((SEQUENCE_LENGTH,), dtype="int32")
    embedding = layers.Embedding(VOCABULARY_SIZE, WIDTH)
    hidden = layers.GlobalAveragePooling1D()(embedding(tokens))
    return compile_token_model(keras.Model(tokens, TiedHead(embedding.embeddings)(hidden)))


def build_einsum_model():
    """Its kernel has the heads first, and the axis that meets the inputs in the middle."""
    stack = [
        keras.Input((SEQUENCE_LENGTH,), dtype="int32"),
        layers.Embedding(VOCABULARY_SIZE, WIDTH),
        layers.EinsumDense("btd,ndh->btnh", (SEQUENCE_LENGTH, 2, 3)),
        layers.Flatten(),
        layers.Dense(VOCABULARY_SIZE),
    ]
    return compile_token_model(keras.Sequential(stack))


def compile_token_model(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tfprobopt.ProbLineSearchSOAP(), loss)
    return model


def make_token_data():
    """The target is the first token."""
    tokens = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(320, SEQUENCE_LENGTH))
    return tokens, tokens[:, 0]


def build_backup_model(optimizer):
    dense = layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((30,)), dense])
    model.compile(optimizer, "mse")
    return model


def make_backup_data(row_count):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2040, 30)).astype("float32")
    y = x[:, :1] + generator.normal(size=(len(x), 1)).astype("float32")
    return x[-row_count:], y[-row_count:]
