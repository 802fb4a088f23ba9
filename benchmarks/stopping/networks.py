"""The stopping problems' own models and losses."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from benchmarks import models


def stack(shape: tuple, *parts: keras.Layer, **options: Any) -> keras.Model:
    return keras.Sequential([keras.Input(shape, **options), *parts])


def bag_of_words(classes: int, masked: bool = False) -> keras.Model:
    parts = [layers.Embedding(5000, 32, mask_zero=masked), layers.Dropout(0.5)]
    parts += [layers.GlobalAveragePooling1D(), layers.Dense(classes)]
    return stack((None,), *parts, dtype="int64")


def two_heads() -> keras.Model:
    hidden = features = keras.Input((21,))
    for _ in range(2):
        hidden = layers.Dense(96, "relu", kernel_regularizer=keras.regularizers.L2(1e-4))(hidden)
    return keras.Model(features, (layers.Dense(5)(hidden), layers.Dense(1)(hidden)))


def recommender(users: int, items: int, deep: bool = False) -> keras.Model:
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
    user, item = layers.Embedding(users, 16)(ids["user"]), layers.Embedding(items, 16)(ids["item"])
    if deep:
        return keras.Model(ids, models.mlp((48,), (32,), 1)(ops.hstack([user, item, user * item])))
    bias = layers.Embedding(items, 1)(ids["item"])
    return keras.Model(ids, layers.Dot(1)([user, item]) + bias)


def lagging_normalization(inputs: int, outputs: int) -> keras.Model:
    """Keras's default momentum, which takes hundreds of steps to forget its start."""
    parts = [layers.Rescaling(20.0, 50.0), layers.Dense(64), layers.BatchNormalization()]
    return stack((inputs,), *parts, layers.ReLU(), layers.Dense(outputs))


def minilm() -> keras.Model:
    from benchmarks.finetune import jobs  # keras-hub takes long to import

    model = jobs.minilm()
    model.backbone.token_embedding.trainable = False
    return model


def pinball(*quantiles: float) -> Callable:
    def loss(y: Any, predicted: Any) -> Any:
        levels, errors = ops.array(quantiles), ops.reshape(y, (-1, 1)) - predicted
        return ops.mean(ops.maximum(levels * errors, (levels - 1) * errors), -1)

    return loss


def gaussian_likelihood(y: Any, predicted: Any) -> Any:
    mean, log_scale = predicted[:, 0], predicted[:, 1]
    return 0.5 * ((ops.ravel(y) - mean) * ops.exp(-log_scale)) ** 2 + log_scale + 0.919


class OwnStep(keras.Model):
    """It has a `train_step` of its own and no `test_step`, as in Keras's examples."""

    def __init__(self) -> None:
        super().__init__()
        self.tracker, self.built = keras.metrics.Mean(name="loss"), True
        self.test_objective = tf.function(self.objective, reduce_retracing=True)

    def objective(self, x: Any) -> tf.Tensor:
        raise NotImplementedError

    def train_step(self, batch: tuple) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = self.objective(*batch)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


class VAE(OwnStep):
    def __init__(self, inputs: int, width: int, latents: int) -> None:
        super().__init__()
        self.encoder = models.mlp((inputs,), (width,), 2 * latents)
        self.decoder = models.mlp((latents,), (width,), inputs)

    def objective(self, x: Any) -> tf.Tensor:
        mean, log_variance = tf.split(self.encoder(x), 2, 1)
        logits = self.decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)))
        errors = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(x, logits), 1)
        divergence = tf.reduce_sum(mean**2 + tf.exp(log_variance) - 1 - log_variance, 1) / 2
        return tf.reduce_mean(errors + divergence)


class TwoTowers(OwnStep):
    """InfoNCE: each left input is to pick its own right one out of the batch."""

    def __init__(self, tower: Callable[[], keras.Model]) -> None:
        super().__init__()
        self.left, self.right = tower(), tower()

    def objective(self, x: Any) -> tf.Tensor:
        left, right = (ops.normalize(f(part)) for f, part in zip((self.left, self.right), x))
        logits = 10 * tf.matmul(left, right, transpose_b=True)
        return tf.reduce_mean(tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits))


def resnet_18() -> keras.Model:
    """With a new head, and all but its last block frozen."""
    from benchmarks.finetune import jobs

    model = jobs.resnet()
    for layer in model.layers[1].layers:
        layer.trainable = layer.name.startswith("stack3_block1")
    return model


def dino() -> keras.Model:
    from benchmarks.finetune import jobs

    return jobs.dino(28)
