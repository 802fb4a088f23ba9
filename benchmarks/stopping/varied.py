"""Tuning problems with less common losses, inputs and duplicates."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

from benchmarks import data, models
from benchmarks.data import drawn, take
from benchmarks.stopping import networks, tasks
from benchmarks.stopping.basic import IMAGE, RMSPROP, SGD, SOAP, fashion, mlp
from benchmarks.stopping.problem import BINARY, TEST_SIZE, Problem

SUBJECTS = ["definitions", "people", "songs-poems", "work", "art", "linux"]


def _texts(size: int, seed: int) -> data.Data:
    texts, labels = data.sayings(["law", "food", "literature", "perl", "startrek"])
    return drawn((np.array(texts, object), labels), size, seed)


def _vectorized_words() -> keras.Model:
    words = layers.TextVectorization(4000, output_sequence_length=30)
    words.adapt(data.sayings()[0])
    parts = [layers.Embedding(4000, 24), layers.GlobalMaxPooling1D(), layers.Dense(5)]
    return networks.stack((), words, *parts, dtype="string")


def _edited(size: int, seed: int) -> data.Data:
    """Each text three times, with one word in twenty replaced."""
    (x, y), test = tasks.sayings(SUBJECTS, size, seed)
    random, x = np.random.default_rng(seed), np.tile(x, (3, 1))
    changed = (x > 0) & (random.random(x.shape) < 0.05)
    return (np.where(changed, random.integers(2, 5000, x.shape), x), np.tile(y, 3)), test


def _oversampled(size: int, seed: int) -> data.Data:
    """The rare class is copied until it is as common as the other. The test is balanced too."""

    def balance(x: np.ndarray, y: np.ndarray) -> data.Arrays:
        rows = np.r_[np.flatnonzero(y == 0), np.resize(np.flatnonzero(y), np.sum(y == 0))]
        return take((x, y), np.random.default_rng(seed).permutation(rows))

    return tuple(balance(*part) for part in tasks.rare(0.06, size, seed))


def _rare_cut(size: int, seed: int) -> data.Data:
    """Whether a diamond's cut is "Fair", as one in thirty is."""
    return tuple(
        take((x, np.int32(y == 4)), slice(15000)) for x, y in data.diamond_cuts(size, seed)
    )


def _weighted_prices(size: int, seed: int) -> tuple:
    parts = data.diamond_prices(size, seed)
    return tuple((x, y[:, None], np.exp(0.7 * y - 0.25)) for x, y in parts)


def _chaos(size: int, seed: int) -> data.Data:
    """The Mackey-Glass series, with noise on each reading."""
    series = [1.2] * 18
    for _ in range(size + TEST_SIZE + 500):
        series.append(0.9 * series[-1] + 0.2 * series[-18] / (1 + series[-18] ** 10))
    noise = 0.5 * np.random.default_rng(seed).normal(size=len(series) - 300)
    return tasks.windows(4 * (np.array(series[300:]) - 0.9) + noise, 32, 6, size)


def _uneven_noise(size: int, seed: int) -> data.Data:
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (size + TEST_SIZE, 8))
    y = x[:, 0] * np.sin(2 * x[:, 1]) + (0.3 + 0.3 * x[:, 2] ** 2) * random.normal(size=len(x))
    return tasks.regression(x, y, size, seed)


def _sales(size: int, seed: int) -> data.Data:
    """Counts drawn in proportion to the houses sold, by city, year and month."""
    (x, y), _ = data.house_sales()
    counts = np.random.default_rng(seed).poisson(1.5 * np.exp(y[:, :1]))
    return drawn((x, counts.astype("float32")), size, seed)


def _separable(size: int, seed: int) -> data.Data:
    x, y = datasets.load_digits(return_X_y=True)
    return data.split(x[y % 5 == 3], y[y % 5 == 3] // 5, size, seed)


def _patches(size: int, seed: int) -> tuple:
    images = datasets.load_sample_images().images
    parts = [extract_patches_2d(i, (6, 6), max_patches=size, random_state=seed) for i in images]
    rows = np.concatenate(parts).reshape(2 * size, -1) / np.float32(255)
    return drawn((rows,), size, seed)


def _two_halves_of_sayings(size: int, seed: int) -> tuple:
    parts = tasks.sayings(SUBJECTS, size, seed, length=24)
    return tuple(((x[:, ::2], x[:, 1::2]),) for x in (parts[0][0], parts[1][0][:1024]))


def _erased_and_mirrored(images: tf.Tensor, labels: tf.Tensor) -> tuple:
    """A band of four rows of each image turns black."""
    starts = tf.random.uniform([tf.shape(images)[0], 1, 1, 1], 0, 25, tf.int32)
    rows = tf.range(28)[:, None, None] - starts
    return tf.image.random_flip_left_right(tf.where((rows >= 0) & (rows < 4), 0.0, images)), labels


def _poisson_network() -> keras.Model:
    return keras.Sequential(
        [models.categorical_mlp((46, 16, 12), 1), layers.Activation("softplus")]
    )


VARIED = {
    "DINOv2, fine-tuned": Problem(
        networks.dino, partial(tasks.coloured, 320, 28), RMSPROP, 4, batch=16
    ),
    "Fashion, ResNet": Problem(models.resnet, partial(fashion(5000), side=28), SOAP, 15),
    "Characters, Transformer": Problem(
        partial(models.transformer, data.ALPHABET, 16, 48, 2),
        partial(tasks.characters, 1500),
        "AdamW",
        35,
    ),
    "Fashion, erased and mirrored": Problem(
        partial(models.cnn, (24, 32), (96,)),
        partial(fashion(2000, 0.15), side=28),
        "AdamW",
        35,
        augment=_erased_and_mirrored,
    ),
    "Rows of Fashion, LSTM": Problem(
        lambda: networks.stack(IMAGE, layers.Reshape((14, 14)), layers.LSTM(96), layers.Dense(10)),
        fashion(6000),
        RMSPROP,
        20,
    ),
    "Raw text": Problem(_vectorized_words, partial(_texts, 700), SOAP, 20),
    "Edited copies of texts": Problem(
        partial(models.text_cnn, 5000, 40, 6), partial(_edited, 1200), "Adam", 15
    ),
    "Sparse words, logistic": Problem(
        lambda: networks.stack((5000,), layers.Dense(6), sparse=True),
        partial(tasks.sayings, SUBJECTS, 2000),
        SGD,
        25,
        prepare=tasks.as_sparse_counts,
    ),
    "Ratings, deep": Problem(
        partial(networks.recommender, 500, 400, deep=True),
        partial(tasks.ratings, 500, 400, 20000),
        "Adam",
        25,
        "huber",
        256,
    ),
    "Fair cuts, class weights": Problem(
        mlp((22,), (96, 48), 1),
        partial(_rare_cut, 5000),
        RMSPROP,
        20,
        BINARY,
        64,
        class_weight={0: 0.5, 1: 15.0},
    ),
    "Oversampled class": Problem(
        mlp((20,), (64, 64), 1), partial(_oversampled, 2500), "Adam", 25, BINARY, 64
    ),
    "Prices, sample weights": Problem(
        mlp((26,), (128,), 1, "gelu"), partial(_weighted_prices, 1200), SGD, 50, "mae"
    ),
    "Mackey-Glass windows": Problem(
        mlp((32,), (128, 64), 1), partial(_chaos, 2500), SOAP, 20, "mse", 64
    ),
    "Five quantiles": Problem(
        mlp((8,), (96, 96), 5),
        partial(_uneven_noise, 1500),
        "AdamW",
        50,
        networks.pinball(0.05, 0.25, 0.5, 0.75, 0.95),
    ),
    "Mean and scale": Problem(
        mlp((8,), (64, 64), 2), partial(_uneven_noise, 2500), SOAP, 25, networks.gaussian_likelihood
    ),
    "Counts by category": Problem(_poisson_network, partial(_sales, 2000), SGD, 30, "poisson"),
    "Threes and eights, logistic": Problem(
        mlp((64,), (), 1), partial(_separable, 200), "AdamW", 120, BINARY
    ),
    "Fashion, bfloat16": Problem(
        mlp(IMAGE, (96, 48), 10), fashion(2500, 0.1), RMSPROP, 20, batch=64, policy="mixed_bfloat16"
    ),
    "Halves of sayings, contrastive": Problem(
        partial(networks.TwoTowers, partial(networks.bag_of_words, 16)),
        partial(_two_halves_of_sayings, 3200),
        "AdamW",
        25,
        None,
    ),
    "Patches, VAE": Problem(
        partial(networks.VAE, 108, 192, 6), partial(_patches, 640), "Adam", 60, None
    ),
}
