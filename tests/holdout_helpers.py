"""A small regression that overfits, and a `fit` that records the weights after each epoch."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

_generator = np.random.default_rng(0)
X = _generator.normal(size=(2040, 30)).astype("float32")
Y = X[:, :1] + _generator.normal(size=(len(X), 1)).astype("float32")
TRAIN, TEST = (X[-60:], Y[-60:]), (X[:-60], Y[:-60])
ONE_FOLD = X[:600], Y[:600]  # enough rows for a single shadow


def build_linear_model(optimizer=None, loss="mse", input_count=30, regularizer=None, **options):
    keras.utils.set_random_seed(0)
    dense = layers.Dense(1, kernel_initializer="zeros", kernel_regularizer=regularizer)
    model = keras.Sequential([keras.Input((input_count,)), dense])
    model.compile(optimizer or keras.optimizers.SGD(0.01), loss, **options)
    return model


def fit_model(model, *callbacks, data=TRAIN, **options):
    """Returns the history, and the weights after each epoch. A tuple becomes a dataset."""
    weights = []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(model.get_weights())
    )
    x = tf.data.Dataset.from_tensor_slices(data).batch(10) if type(data) is tuple else data
    options = {"epochs": 300, "shuffle": False, "verbose": 0} | options
    return model.fit(x, callbacks=[*callbacks, recorder], **options).history, weights


def compute_squared_error(weights, examples=TEST):
    return np.mean((examples[0] @ weights[0] + weights[1] - examples[1]) ** 2)


def create_interrupt(interrupted_epoch):
    def raise_interrupt(epoch, logs):
        if epoch == interrupted_epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=raise_interrupt)


def generate_batches(x, y, pass_count):
    starts = list(range(0, len(x), 10)) * pass_count
    return ((x[start : start + 10], y[start : start + 10]) for start in starts)
