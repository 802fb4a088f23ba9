"""The table of layers and models whose statistics are checked against a loop over examples."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers as L
from keras import ops

BATCH = 6


class Case(NamedTuple):
    """`build` maps an input to an output. `fallback` names the weights without an exact rule."""

    shape: tuple
    build: Callable
    fallback: tuple = ()
    ids: bool = False


def lora(layer):
    def build(x):
        layer.build(x.shape)
        layer.enable_lora(2, lora_alpha=3)
        return layer(x)

    return build


def chain(*makers):
    def build(x):
        for layer in makers:
            x = layer(x)
        return x

    return build


def repeated(layer, times):
    return chain(*[layer] * times)


def attend(layer):
    return lambda x: layer(x, x)


class Scale(L.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:], name="factor")

    def call(self, x):
        return ops.sin(x * self.factor)


class Tied(L.Layer):
    def build(self, shape):
        self.table = L.Embedding(7, 4)
        self.mix = L.Dense(4, activation="tanh")

    def call(self, ids):
        return self.mix(self.table(ids)) @ ops.transpose(self.table.embeddings)


class Positions(L.Layer):
    def __init__(self, combine, **kwargs):
        super().__init__(**kwargs)
        self.combine = combine
        self.tokens, self.places = L.Embedding(7, 4), L.Embedding(9, 4, name="places")

    def call(self, ids):
        return self.combine(self.tokens(ids), self.places(ops.arange(ops.shape(ids)[1])))


class Around(L.Layer):
    """Applies a Dense layer between two rearrangements."""

    def __init__(self, before, after, **kwargs):
        super().__init__(**kwargs)
        self.before, self.after = before, after
        self.dense = L.Dense(4, activation="tanh", name="inner")

    def call(self, x):
        return self.after(self.dense(self.before(x)))


class DoubledDense(L.Dense):
    def call(self, x):
        return super().call(2 * x)


class NarrowDense(L.Dense):
    def __init__(self, **kwargs):
        super().__init__(2, **kwargs)


class Penalised(L.Layer):
    def build(self, shape):
        self.centre = self.add_weight(shape=shape[-1:], name="centre")

    def call(self, x):
        self.add_loss(ops.mean((x - self.centre) ** 2) + ops.mean(x))
        return x


def swap(x):
    return ops.transpose(x, (1, 0, 2))


def siamese(layer):
    return lambda x: layer(x) * layer(ops.flip(x, 1))


def with_state(x):
    _, *state = L.LSTM(3, return_state=True)(x)
    return L.LSTM(3, return_sequences=True)(x, initial_state=state)


def masked(layer):
    return chain(L.Embedding(7, 3, mask_zero=True), layer)


def cases():
    """Returns fresh layers for every case."""
    tanh = {"activation": "tanh"}
    same = {"padding": "same"}
    first = {"data_format": "channels_first"}
    image, sequence, ids = (7, 6, 4), (5, 4), {"ids": True}
    return {
        "dense": Case((4,), chain(L.Dense(5, **tanh), L.Dense(3, use_bias=False))),
        "dense rank 3": Case(sequence, L.Dense(3, **tanh)),
        "dense rank 4": Case(image, L.Dense(5)),
        "dense lora": Case(sequence, lora(L.Dense(3, **tanh))),
        "dense with a layer as activation": Case((4,), L.Dense(3, activation=L.PReLU())),
        "dense subclass": Case((4,), NarrowDense()),
        "einsum": Case(sequence, L.EinsumDense("abc,cde->abde", (5, 2, 3), "tanh", "de")),
        "einsum ellipsis": Case(sequence, L.EinsumDense("...x,xy->...y", 3, bias_axes="y")),
        "einsum by position": Case(sequence, L.EinsumDense("abc,bcd->abd", (5, 3), None, "b")),
        "attention": Case(sequence, attend(L.MultiHeadAttention(2, 3))),
        "grouped attention": Case(sequence, attend(L.GroupQueryAttention(2, 4, 2))),
        "conv1d": Case((9, 4), L.Conv1D(3, 4, strides=2, **same, **tanh)),
        "conv1d causal": Case((9, 4), L.Conv1D(3, 3, dilation_rate=2, padding="causal")),
        "conv2d": Case(image, chain(L.Conv2D(3, 3, **tanh), L.MaxPool2D(), L.Conv2D(2, 1))),
        "conv2d strides": Case(image, L.Conv2D(3, (2, 3), strides=(3, 2), **same)),
        "conv2d valid strides": Case(image, L.Conv2D(3, 1, strides=2, use_bias=False)),
        "conv2d dilation": Case(image, L.Conv2D(3, (2, 3), dilation_rate=(3, 2), **same)),
        "conv2d groups": Case(image, L.Conv2D(6, 3, groups=2, **same)),
        "conv2d channels first": Case(image, L.Conv2D(3, 2, **first)),
        "conv2d few channels": Case((7, 6, 2), L.Conv2D(3, (3, 2), dilation_rate=(2, 1), **same)),
        "conv3d wide": Case((3, 5, 4, 4), L.Conv3D(2, (2, 3, 2), strides=(1, 2, 1))),
        "conv3d": Case((4, 5, 4, 2), L.Conv3D(3, (2, 3, 2), strides=(1, 2, 1), **same)),
        "transposed 1d": Case(sequence, L.Conv1DTranspose(3, 3, strides=2, **tanh)),
        "transposed 2d": Case((3, 4, 2), L.Conv2DTranspose(3, (3, 4), strides=2, **same)),
        "transposed padded": Case((3, 4, 2), L.Conv2DTranspose(3, 3, 3, output_padding=1)),
        "transposed gaps": Case((3, 4, 2), L.Conv2DTranspose(3, 2, strides=3)),
        "transposed 3d": Case((2, 3, 2, 2), L.Conv3DTranspose(2, 2, strides=2)),
        "depthwise 1d": Case((9, 4), L.DepthwiseConv1D(3, strides=2, depth_multiplier=2)),
        "depthwise 2d": Case(image, L.DepthwiseConv2D(3, depth_multiplier=2, **same, **tanh)),
        "depthwise dilated": Case(image, L.DepthwiseConv2D(2, dilation_rate=2)),
        "separable 1d": Case((9, 4), L.SeparableConv1D(3, 3, **same)),
        "separable 2d": Case(image, L.SeparableConv2D(3, 3, 2, depth_multiplier=2, **tanh)),
        "embedding": Case((8,), L.Embedding(7, 3), **ids),
        "embedding of scalars": Case((), L.Embedding(7, 3), **ids),
        "embedding masked": Case((8,), masked(L.GlobalAveragePooling1D()), **ids),
        "embedding lora": Case((8,), lora(L.Embedding(7, 3)), **ids),
        "embedding twice": Case((8,), siamese(L.Embedding(7, 3)), **ids),
        "positions": Case((BATCH,), Positions(lambda a, b: a + b), **ids),
        "layer norm": Case(image, L.LayerNormalization(axis=(1, 3))),
        "layer norm without shift": Case(sequence, L.LayerNormalization(center=False)),
        "group norm": Case(image, L.GroupNormalization(2)),
        "rms norm": Case(sequence, L.RMSNormalization()),
        "frozen batch norm": Case((4,), chain(L.Dense(3), L.BatchNormalization(trainable=False))),
        "prelu": Case(image, chain(L.PReLU(shared_axes=[1]), L.PReLU())),
        "nested": Case((4,), keras.Sequential([L.Dense(3, **tanh), L.Dense(2)])),
        "time distributed": Case(sequence, L.TimeDistributed(L.Dense(3, **tanh))),
        "time distributed conv": Case((2, 5, 5, 2), L.TimeDistributed(L.Conv2D(3, 2))),
        "called twice": Case((4,), repeated(L.Dense(4, **tanh), 2)),
        "called six times": Case((4,), repeated(L.Dense(4, **tanh), 6)),
        "conv called twice": Case(image, repeated(L.Conv2D(4, 2, **tanh), 2)),
        "lstm": Case(sequence, L.LSTM(3)),
        "lstm with state": Case(sequence, with_state),
        "gru": Case(sequence, L.GRU(3, return_sequences=True, go_backwards=True)),
        "simple rnn": Case(sequence, L.SimpleRNN(3, use_bias=False)),
        "masked gru": Case((8,), masked(L.GRU(3, return_sequences=True)), **ids),
        "bidirectional": Case(
            (8,), masked(L.Bidirectional(L.LSTM(2, return_sequences=True))), **ids
        ),
        "regularizers": Case(
            (4,),
            L.Dense(
                3,
                kernel_regularizer="l2",
                bias_regularizer=keras.regularizers.L1L2(0.01),
                activity_regularizer="l2",
            ),
        ),
        "frozen": Case((4,), chain(L.Dense(3), L.Dense(3, trainable=False))),
        # Weights in the fallback.
        "custom layer": Case((4,), chain(L.Dense(3), Scale(), L.Dense(2)), ("factor",)),
        "custom add_loss": Case((4,), chain(L.Dense(3), Penalised(), L.Dense(2)), ("centre",)),
        "overridden call": Case((4,), DoubledDense(3, name="own"), ("own",)),
        "tied": Case((5,), Tied(), ("embeddings",), **ids),
        "scaled by positions": Case((BATCH,), Positions(ops.multiply), ("places",), **ids),
        "conv lora": Case(image, lora(L.Conv2D(3, 2)), ("lora",)),
        "generic rnn": Case(sequence, L.RNN(L.GRUCell(3, reset_after=False)), ("gru_cell",)),
        "time major": Case((BATCH, 4), Around(swap, swap), ("inner",)),
        "time in the batch": Case(
            sequence,
            Around(lambda x: ops.reshape(x, (-1, 4)), lambda x: ops.reshape(x, (-1, 5, 4))),
            ("inner",),
        ),
    }


def make(name, size=BATCH):
    """Returns the case's compiled model with random weights, and a batch for it."""
    case, random = cases()[name], np.random.default_rng(1)
    inputs = keras.Input(case.shape, dtype="int32" if case.ids else None)
    hidden = case.build(inputs)
    if case.ids and len(hidden.shape) == 3:
        model = keras.Model(inputs, L.Dense(2)(hidden))  # keeps any mask
    else:
        model = keras.Model(inputs, hidden)
    for weight in model.trainable_weights:
        weight.assign(random.normal(size=weight.shape) / 2)
    model.compile(loss=keras.losses.MeanSquaredError(reduction="sum" if case.ids else "mean"))
    x = random.normal(size=(size, *case.shape))
    if case.ids:
        x = random.integers(0, 7, x.shape)
    return model, x, random.normal(size=(size, *model.output_shape[1:]))
