"""Fifteen problems that were written for the holdout criterion, and have guided no change."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import data, models
from benchmarks.data import take
from benchmarks.stopping import networks, structured, tasks
from benchmarks.stopping.basic import IMAGE, RMSPROP, SGD, SOAP, fashion, mlp
from benchmarks.stopping.problem import BINARY, TEST_SIZE, Problem

TOPICS = ["cookie", "zippy", "wisdom", "platitudes", "education"]


def load_sensor_windows(size: int, seed: int) -> data.Data:
    """Windows of a series with two periods, a slowly changing level and heavy-tailed noise."""
    generator, steps = np.random.default_rng(seed), np.arange(size + TEST_SIZE + 200)
    level = np.convolve(generator.normal(0, 0.1, len(steps)), 0.98 ** np.arange(300))[: len(steps)]
    cycles = np.sin(steps / 3) * (1 + 0.5 * np.sin(steps / 29))
    return tasks.windows(cycles + level + 0.3 * generator.standard_t(5, len(steps)), 36, 4, size)


def load_photo_sessions(size: int, seed: int) -> data.Data:
    """Six adjacent views of each garment, each shifted and with its own exposure."""
    generator = np.random.default_rng(seed)

    def add_views(x: np.ndarray, y: np.ndarray) -> data.Arrays:
        shifts = generator.integers(-1, 2, (6 * len(x), 2))
        views = np.array([np.roll(v, s, (0, 1)) for v, s in zip(x.repeat(6, 0), shifts)])
        return np.float32(views * generator.uniform(0.7, 1.3, (len(views), 1, 1, 1))), y.repeat(6)

    train, test = tasks.fashion(size, seed)
    return add_views(*train), add_views(*take(test, slice(500)))


def load_garment_pairs(seed: int) -> tuple:
    return tuple(structured.make_pairs(*part, 4000, seed) for part in tasks.fashion(800, seed))


def load_ratings_by_user(seed: int) -> data.Data:
    train, test = tasks.ratings(400, 250, 14000, seed)
    return take(train, np.argsort(train[0]["user"], kind="stable")), test


def load_masked_images(size: int, seed: int) -> tuple:
    """The target is the lower half of the image whose upper half is the input."""
    parts = [x.reshape(len(x), 2, -1) for x, _ in tasks.fashion(size, seed)]
    return tuple((x[:, 0], x[:, 1]) for x in parts)


def flip_and_add_noise(images: tf.Tensor, labels: tf.Tensor) -> tuple:
    noise = 0.08 * tf.random.normal(tf.shape(images))
    return tf.image.random_flip_left_right(images) + noise, labels


def build_normalized_cnn() -> keras.Model:
    blocks = [layers.Conv2D(24, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()]
    head = [layers.Conv2D(32, 3, activation="relu"), layers.Flatten(), layers.Dropout(0.3)]
    return networks.stack(IMAGE, *blocks, *head, layers.Dense(10))


def build_text_gru() -> keras.Model:
    parts = [layers.Embedding(5000, 24, mask_zero=True), layers.GRU(24), layers.Dense(len(TOPICS))]
    return networks.stack((None,), *parts, dtype="int64")


HELD_OUT = {
    "Fashion, CNN with BatchNorm": Problem(
        build_normalized_cnn, fashion(6000, 0.05), SOAP, 15, batch=64
    ),
    "Fashion, wide MLP": Problem(mlp(IMAGE, (512, 256), 10), fashion(12000), "Adam", 25, batch=128),
    "Fashion, flips and noise": Problem(
        partial(models.cnn, (12, 24), (48,), IMAGE),
        fashion(1800, 0.1),
        RMSPROP,
        35,
        augment=flip_and_add_noise,
    ),
    "Topics, GRU": Problem(
        build_text_gru, partial(tasks.sayings, TOPICS, 2000, length=20), "Adam", 15
    ),
    "Diamond cuts, few rows": Problem(
        mlp((22,), (96, 48), 5), partial(data.diamond_cuts, 350), SOAP, 40
    ),
    "Lower halves from upper": Problem(
        mlp((98,), (256,), 98), partial(load_masked_images, 1500), SGD, 60, "mse", as_arrays=True
    ),
    "Six views of each garment": Problem(
        mlp(IMAGE, (128,), 10), partial(load_photo_sessions, 500), "Adam", 40, as_arrays=True
    ),
    "Subjects of eight rows": Problem(
        mlp((14,), (96,), 1),
        partial(structured.load_subjects, 300, 8),
        "AdamW",
        50,
        "mae",
        as_arrays=True,
    ),
    "Sensor windows in order": Problem(
        mlp((36,), (96, 48), 1),
        partial(load_sensor_windows, 3000),
        SOAP,
        20,
        "huber",
        as_arrays=True,
    ),
    "Ratings sorted by user": Problem(
        partial(networks.recommender, 400, 250),
        load_ratings_by_user,
        "Adam",
        40,
        "mse",
        128,
        as_arrays=True,
    ),
    "Pairs of garments": Problem(
        partial(structured.build_siamese_network, IMAGE, 96),
        load_garment_pairs,
        "Adam",
        30,
        BINARY,
        as_arrays=True,
    ),
    "Mixup with noisy labels": Problem(
        mlp(IMAGE, (192,), 10),
        partial(structured.load_one_hot, fashion(2000, 0.15)),
        "Adam",
        50,
        structured.SOFT_LABELS,
        augment=partial(structured.apply_mixup, 0.4),
    ),
    "A larger graph": structured.create_graph_problem(900, 300, RMSPROP, 150),
    "Cox, small batches": Problem(
        mlp((12,), (64,), 1),
        partial(structured.load_survival_times, 2500, 0.12),
        RMSPROP,
        25,
        structured.compute_cox_loss,
        16,
    ),
    "Prices sorted by price": Problem(
        mlp((26,), (128, 64), 1),
        partial(structured.sort_by_target, partial(data.diamond_prices, 1000)),
        "SGD, cosine",
        60,
        "huber",
        as_arrays=True,
    ),
}
