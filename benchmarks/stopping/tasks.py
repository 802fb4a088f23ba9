"""The stopping problems' data. Each loader takes a seed last."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn import datasets, preprocessing

from benchmarks import data
from benchmarks.data import drawn, take
from benchmarks.stopping.problem import TEST_SIZE, size_of


def fashion(size: int, seed: int, wrong: float = 0.0, side: int = 14) -> data.Data:
    """The test labels are as noisy as the training labels."""
    random = np.random.default_rng(seed)
    train, test = data.fashion_subset(size, seed)
    return tuple(
        (
            x.reshape(-1, side, 28 // side, side, 28 // side, 1).mean((2, 4)),
            np.where(random.random(len(y)) < wrong, random.integers(10, size=len(y)), y),
        )
        for x, y in (train, take(test, slice(TEST_SIZE)))
    )


def digits(size: int, seed: int) -> data.Data:
    x, y = datasets.load_digits(return_X_y=True)
    return drawn((x.astype("float32") / 16, y), size, seed)


def regression(x: np.ndarray, y: np.ndarray, size: int, seed: int) -> data.Data:
    return data.split(x, preprocessing.scale(y).astype("float32")[:, None], size, seed)


def friedman(size: int, seed: int) -> data.Data:
    x, y = datasets.make_friedman1(size + TEST_SIZE, noise=1, random_state=0)
    return regression(x, y, size, seed)


def diabetes(size: int, seed: int) -> data.Data:
    return regression(*datasets.load_diabetes(return_X_y=True), size, seed)


def noise(size: int, seed: int) -> data.Data:
    random = np.random.default_rng(seed)
    return regression(*(random.normal(size=(size + TEST_SIZE, *s)) for s in [(20,), ()]), size, 0)


def weighted_topics(size: int, seed: int) -> tuple:
    x, y = datasets.make_multilabel_classification(
        size + TEST_SIZE, 40, n_classes=8, random_state=0
    )
    parts = data.split(x, y.astype("float32"), size, seed)
    return tuple((x, y, np.where(x[:, 0] > 0, 1.5, 0.5).astype("float32")) for x, y in parts)


def characters(size: int, seed: int) -> data.Data:
    (x, y), test = data.characters(16)
    chosen = 4 * np.random.default_rng(seed).permutation(len(x) // 4)[:size]  # none overlap
    return (x[chosen], y[chosen]), take(test, slice(600))


def sayings(subjects: Sequence[str], size: int, seed: int, length: int = 40) -> data.Data:
    """Each saying's words as ids, padded on the right. The target is its subject."""
    texts, labels = data.sayings(subjects)
    words = keras.layers.TextVectorization(5000, output_sequence_length=length)
    words.adapt(texts)
    ids = words(texts).numpy()
    return drawn(take((ids, labels), ids[:, 0] > 0), size, seed)


def tokenized_sayings(size: int, seed: int) -> data.Data:
    from benchmarks.finetune import jobs  # keras-hub takes long to import

    train, test = jobs.sayings()
    return drawn(train, size, seed)[0], take(test, slice(500))


def cut_and_weight(size: int, seed: int) -> tuple:
    return tuple((x[:, 1:], (y, x[:, :1])) for x, y in data.diamond_cuts(size, seed))


def rare(share: float, size: int, seed: int) -> data.Data:
    x, y = datasets.make_classification(
        size + 30000, 20, n_informative=8, weights=[1 - share], flip_y=0, random_state=1
    )
    return data.split(x, y, size, seed)


def ratings(users: int, items: int, size: int, seed: int) -> data.Data:
    """Stars from a matrix of rank four, with noise. Some items are far more popular."""
    random, count = np.random.default_rng(seed), size + TEST_SIZE
    popularity = 1 / np.arange(10, 10 + items)
    user = random.integers(users, size=count)
    item = random.choice(items, count, p=popularity / popularity.sum())
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(items, 4))
    liking = 0.4 * np.sum(tastes[user] * traits[item], 1) + 0.5 * traits[item, 0]
    stars = np.clip(np.round(3 + liking + 0.5 * random.normal(size=count)), 1, 5)
    return drawn(({"user": user, "item": item}, np.float32(stars - 3)[:, None]), size, seed)


def counts(size: int, seed: int) -> data.Data:
    random = np.random.default_rng(seed)
    x = random.normal(size=(size + TEST_SIZE, 15))
    y = random.poisson(np.exp(np.sin(2 * x[:, :1]) + 0.4 * x[:, 1:2] * np.tanh(x[:, 2:3]) - 0.5))
    return data.split(x, y.astype("float32"), size, seed)


def windows(series: np.ndarray, length: int, horizon: int, size: int) -> data.Data:
    """Every window, with a later value as its target. The test comes after the training data."""
    rows = np.lib.stride_tricks.sliding_window_view(series.astype("float32"), length + horizon)
    examples = rows[:, :length], rows[:, -1:]
    return take(examples, slice(size)), take(examples, slice(size + 2 * length, None))


def drifting_season(size: int, seed: int) -> data.Data:
    steps = np.arange(size + TEST_SIZE)
    shocks = 0.25 * np.random.default_rng(seed).normal(size=len(steps))
    drift = np.convolve(shocks, 0.95 ** np.arange(200))[: len(steps)]
    return windows(np.sin(steps * 2 * np.pi / 24) + drift, 48, 12, size)


def parity(bits: int, size: int, seed: int) -> data.Data:
    """The loss stays at chance for long, and then falls to the labels' noise."""
    random = np.random.default_rng(seed)
    x = random.choice([-1, 1], (size + TEST_SIZE, 12))
    y = (x[:, :bits].prod(1) > 0) ^ (random.random(len(x)) < 0.1)
    return drawn((np.float32(x + 0.1 * random.normal(size=x.shape)), y.astype(int)), size, seed)


def copied(load: Callable, copies: int, jitter: float, seed: int) -> data.Data:
    """Each training example several times in a row, with noise on the inputs."""
    train, test = load(seed)
    x, y = take(train, np.repeat(np.arange(size_of(train)), copies))
    return (np.float32(x + jitter * np.random.default_rng(seed).normal(size=x.shape)), y), test


def inputs_only(load: Callable, seed: int) -> tuple:
    return tuple((x.reshape(len(x), -1),) for x, _ in load(seed))


def halves(size: int, seed: int) -> tuple:
    """The upper and the lower half of each image."""
    parts = [x.reshape(len(x), 2, -1) for x, _ in fashion(size, seed)]
    return tuple(((x[:1024, 0], x[:1024, 1]),) for x in parts)


def shift_and_flip(images: tf.Tensor, labels: tf.Tensor) -> tuple:
    """Each image on its own, by up to a pixel. What comes in at the edge is black."""
    count, side = tf.shape(images)[0], images.shape[1]
    padded = tf.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]])
    for axis in (1, 2):
        starts = tf.random.uniform([count, 1], 0, 3, tf.int32)
        padded = tf.gather(padded, starts + tf.range(side), axis=axis, batch_dims=1)
    return tf.image.random_flip_left_right(padded), labels


def cropped_and_brightened(images: tf.Tensor, labels: tf.Tensor) -> tuple:
    count = tf.shape(images)[0]
    corners = tf.random.uniform([count, 4], -0.06, 0.06) + [0.0, 0.0, 1.0, 1.0]
    images = tf.image.crop_and_resize(images, corners, tf.range(count), images.shape[1:3])
    return images * tf.random.uniform([count, 1, 1, 1], 0.8, 1.2), labels


def jittered(x: tf.Tensor, y: Any) -> tuple:
    return x + 0.02 * tf.random.normal(tf.shape(x)), y


def padded_on_the_left(ids: tf.Tensor, y: Any) -> tuple:
    """To the longest text of the batch."""
    words = tf.RaggedTensor.from_tensor(ids, padding=0)
    return words[:, ::-1].to_tensor()[:, ::-1], y


def as_sparse_counts(ids: tf.Tensor, y: Any) -> tuple:
    bag = tf.math.bincount(tf.cast(ids, tf.int32), minlength=5000, axis=-1, dtype=tf.float32)
    return tf.sparse.from_dense(tf.ensure_shape(tf.sign(bag), [None, 5000])), y


def coloured(size: int, pixels: int, seed: int) -> data.Data:
    """Fashion-MNIST, as pretrained image models take it."""
    from benchmarks.finetune import jobs

    train, test = jobs.clothes(pixels)
    return data.drawn(train, size, seed)[0], data.take(test, slice(500))
