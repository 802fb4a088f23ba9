"""The networks that the benchmarks train. Classifiers return logits."""

from collections.abc import Sequence

import keras
from keras import layers


def mlp(shape, widths, outputs, activation="relu"):
    hidden = [layers.Dense(width, activation) for width in widths]
    return keras.Sequential([keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(outputs)])


def cnn(filters=(32, 64), head=(), shape=(28, 28, 1), outputs=10):
    stack = [keras.Input(shape)]
    for count in filters:
        stack += [layers.Conv2D(count, 3, activation="relu"), layers.MaxPool2D()]
    stack += [layers.Flatten(), *(layers.Dense(width, "relu") for width in head)]
    return keras.Sequential([*stack, layers.Dense(outputs)])


class TokensAndPositions(layers.Layer):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.tokens = layers.Embedding(vocabulary, width)
        self.positions = layers.Embedding(length, width)

    def call(self, ids):
        return self.tokens(ids) + self.positions(keras.ops.arange(ids.shape[1]))


def transformer(vocabulary, length, width=64, blocks=2, heads=4):
    """A causal language model."""
    ids = keras.Input((length,), dtype="int32")
    x = TokensAndPositions(vocabulary, length, width)(ids)
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, width // heads)(normed, normed, use_causal_mask=True)
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(ids, layers.Dense(vocabulary)(layers.LayerNormalization()(x)))


def lstm(shape=(28, 28), units=128, outputs=10):
    return keras.Sequential([keras.Input(shape), layers.LSTM(units), layers.Dense(outputs)])


def normalized_mlp(inputs: int, widths: Sequence[int], outputs: int) -> keras.Model:
    stack = [keras.Input((inputs,))]
    for width in widths:
        stack += [layers.Dense(width, use_bias=False), _batch_norm(), layers.ReLU()]
        stack += [layers.Dropout(0.1)]
    return keras.Sequential([*stack, layers.Dense(outputs)])


def resnet(filters: Sequence[int] = (12, 24)) -> keras.Model:
    """One residual block at each of 7 × 7 and 4 × 4 pixels, with BatchNormalization and dropout."""

    def convolve(x: keras.KerasTensor, count: int, size: int = 3, stride: int = 1):
        return _batch_norm()(layers.Conv2D(count, size, stride, "same", use_bias=False)(x))

    x = images = keras.Input((28, 28, 1))
    for count, stride in zip(filters, (4, 2)):
        x = layers.ReLU()(convolve(x, count, stride + 1, stride))
        x = layers.ReLU()(x + convolve(layers.ReLU()(convolve(x, count)), count))
    return keras.Model(images, layers.Dense(10)(layers.Dropout(0.2)(layers.Flatten()(x))))


def _batch_norm() -> layers.Layer:
    # At Keras's 0.99 the moving statistics would still remember their start after a short run.
    return layers.BatchNormalization(momentum=0.9)


def autoencoder() -> keras.Model:
    return keras.Sequential([mlp((784,), (128, 32, 128), 784), layers.Activation("sigmoid")])


def character_rnn(vocabulary: int, length: int, kind: type = layers.LSTM) -> keras.Model:
    ids = keras.Input((length,), dtype="int32")
    states = kind(64, return_sequences=True)(layers.Embedding(vocabulary, 16)(ids))
    return keras.Model(ids, layers.Dense(vocabulary)(states))


def denoiser(size: int = 12, filters: int = 16) -> keras.Model:
    x = noisy = keras.Input((size, size, 3))
    for _ in range(3):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    return keras.Model(noisy, noisy + layers.Conv2D(3, 3, padding="same")(x))


def text_cnn(vocabulary: int, length: int, outputs: int) -> keras.Model:
    stack = [keras.Input((length,), dtype="int32"), layers.Embedding(vocabulary, 24)]
    stack += [layers.Conv1D(48, 3, activation="relu"), layers.GlobalMaxPooling1D()]
    return keras.Sequential([*stack, layers.Dropout(0.3), layers.Dense(outputs)])


def categorical_mlp(levels: Sequence[int], outputs: int) -> keras.Model:
    ids = keras.Input((len(levels),), dtype="int32")
    x = layers.Concatenate()([layers.Embedding(n, 8)(ids[:, i]) for i, n in enumerate(levels)])
    return keras.Model(ids, mlp(x.shape[1:], (48, 48), outputs, "gelu")(x))


MODES = {"graph": {}, "eager": {"run_eagerly": True}, "xla": {"jit_compile": True}}


def compile_classifier(model, optimizer, mode="graph"):
    binary = model.output_shape[-1] == 1
    loss = keras.losses.BinaryCrossentropy if binary else keras.losses.SparseCategoricalCrossentropy
    model.compile(optimizer, loss(from_logits=True), **MODES[mode])
    return model
