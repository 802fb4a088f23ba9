"""Tuning problems whose rows are related, or whose batches are arranged."""

import dataclasses
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn import datasets

from benchmarks import data
from benchmarks.data import take
from benchmarks.stopping import tasks
from benchmarks.stopping.basic import IMAGE, RMSPROP, SOAP, fashion, mlp
from benchmarks.stopping.problem import BINARY, TEST_SIZE, Problem


def load_subjects(subject_count: int, rows_per_subject: int, seed: int) -> data.Data:
    """Each subject's rows are adjacent, and share ten inputs and an offset of the target."""
    generator, size = np.random.default_rng(seed), subject_count * rows_per_subject
    subjects = np.arange(size + TEST_SIZE) // rows_per_subject
    traits = generator.normal(size=(subjects[-1] + 1, 11))[subjects]
    x = np.c_[traits[:, 1:], np.zeros((len(subjects), 4))]
    x += generator.normal(size=x.shape) * np.r_[[0.1] * 10, [1] * 4]
    y = x[:, 0] + x[:, 10] + np.tanh(x[:, 11]) + traits[:, 0] + generator.normal(0, 0.3, len(x))
    examples = np.float32(x), np.float32(y[:, None])
    return take(examples, slice(size)), take(examples, slice(size, None))


def sort_by_target(load: Any, seed: int) -> data.Data:
    train, test = load(seed)
    return take(train, np.argsort(np.ravel(train[1]), kind="stable")), test


def make_pairs(images: np.ndarray, labels: np.ndarray, count: int, seed: int) -> tuple:
    """Random pairs, of which half have one label."""
    generator = np.random.default_rng(seed)
    left, is_same = generator.integers(len(images), size=count), generator.random(count) < 0.5
    right = [
        generator.choice(np.flatnonzero((labels == labels[i]) == s)) for i, s in zip(left, is_same)
    ]
    return (images[left], images[right]), np.float32(is_same)


def load_digit_pairs(seed: int) -> tuple:
    return tuple(make_pairs(*part, 3000, seed) for part in tasks.digits(300, seed))


def build_siamese_network(shape: tuple, width: int) -> keras.Model:
    tower, inputs = mlp(shape, (width,), 16)(), (keras.Input(shape), keras.Input(shape))
    return keras.Model(inputs, layers.Dense(1)(ops.abs(tower(inputs[0]) - tower(inputs[1]))))


def load_one_hot(load: Any, seed: int) -> data.Data:
    return tuple((x, np.eye(10, dtype="float32")[y]) for x, y in load(seed))


def apply_mixup(concentration: float, x: tf.Tensor, y: tf.Tensor) -> tuple:
    first, second = tf.unstack(tf.random.gamma([2, tf.shape(x)[0]], concentration))
    fraction = tf.math.divide_no_nan(first, first + second)
    return tuple(t + tf.einsum("i,i...->i...", fraction, tf.roll(t, 1, 0) - t) for t in (x, y))


def load_graph(node_count: int, labelled_count: int, seed: int) -> tuple:
    """One graph of four communities. The sample weights select the training and the test nodes."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 4, node_count)
    density = np.where(labels == labels[:, None], 16, 2.4) / node_count
    edges = np.triu(generator.random(density.shape) < density, 1)
    adjacency = edges + edges.T + np.eye(node_count)
    features = 0.2 * generator.normal(size=(4, 30))[labels] + generator.normal(
        size=(node_count, 30)
    )
    inputs = np.float32(features), np.float32(adjacency / adjacency.sum(1, keepdims=True))
    is_labelled = np.arange(node_count) < labelled_count
    return tuple((inputs, labels, np.float32(mask)) for mask in (is_labelled, ~is_labelled))


def split_graph(examples: tuple) -> tuple[tuple, tuple]:
    inputs, labels, mask = examples
    is_late = np.cumsum(mask) > 0.8 * mask.sum()
    return (inputs, labels, mask * ~is_late), (inputs, labels, mask * is_late)


def create_graph_problem(
    node_count: int, labelled_count: int, optimizer: str, epochs: int
) -> Problem:
    def build_network() -> keras.Model:
        features, adjacency = keras.Input((30,)), keras.Input((node_count,))
        hidden = ops.relu(ops.matmul(adjacency, layers.Dense(16)(features)))
        return keras.Model((features, adjacency), ops.matmul(adjacency, layers.Dense(4)(hidden)))

    load = partial(load_graph, node_count, labelled_count)
    return Problem(
        build_network, load, optimizer, epochs, batch=node_count, shuffle=False, split=split_graph
    )


def load_survival_times(size: int, event_fraction: float, seed: int) -> data.Data:
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(size + TEST_SIZE, 12))
    times = generator.exponential(np.exp(-x[:, 0] - 0.7 * x[:, 1] * x[:, 2] - np.tanh(x[:, 3])))
    cutoff = np.quantile(times, event_fraction) * generator.uniform(0.5, 1.5, len(x))
    return data.split(x, np.float32(np.c_[np.minimum(times, cutoff), times <= cutoff]), size, seed)


def compute_cox_loss(targets: tf.Tensor, log_risk: tf.Tensor) -> tf.Tensor:
    """It is 0/0 on a batch without an event."""
    at_risk = tf.cast(targets[None, :, 0] >= targets[:, :1], tf.float32)
    log_sum = tf.reduce_logsumexp(tf.transpose(log_risk) - 1e9 * (1 - at_risk), 1)
    return tf.reduce_sum(targets[:, 1] * (log_sum - log_risk[:, 0])) / tf.reduce_sum(targets[:, 1])


def load_ranked_pairs(pair_count: int, feature_count: int, seed: int) -> data.Data:
    """Of the rows 2i and 2i + 1, the first has the higher noisy score."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(pair_count + TEST_SIZE // 2, 2, feature_count)).astype("float32")
    scores = x[..., :3].sum(-1) + x[..., 3] * x[..., 4] + generator.normal(size=x.shape[:2])
    x = np.take_along_axis(x, np.argsort(-scores, 1)[..., None], 1).reshape(-1, feature_count)
    examples = x, np.zeros((len(x), 1), "float32")
    return take(examples, slice(2 * pair_count)), take(examples, slice(2 * pair_count, None))


def compute_pair_loss(_: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    return tf.repeat(tf.nn.softplus(scores[1::2, 0] - scores[0::2, 0]), 2)


def load_clusters(size: int, seed: int) -> data.Data:
    x, y = datasets.make_classification(size + TEST_SIZE, 30, n_informative=10, random_state=2)
    return data.split(x, np.float32(y), size, seed)


SOFT_LABELS = keras.losses.CategoricalCrossentropy(from_logits=True)
SUMMED = keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum")
_windows = Problem(mlp((48,), (64, 64), 1), partial(tasks.drifting_season, 1500), "Adam", 60, "mse")

STRUCTURED = {
    "Subjects in order": Problem(
        mlp((14,), (64, 64), 1), partial(load_subjects, 100, 20), SOAP, 15, "mse", as_arrays=True
    ),
    "Windows in order": dataclasses.replace(_windows, as_arrays=True),
    "Sorted by class": Problem(
        mlp(IMAGE, (128,), 10), partial(sort_by_target, fashion(1500)), SOAP, 20, as_arrays=True
    ),
    "Pairs that share images": Problem(
        partial(build_siamese_network, (64,), 64), load_digit_pairs, SOAP, 15, BINARY
    ),
    "Mixup": Problem(
        mlp(IMAGE, (128,), 10),
        partial(load_one_hot, fashion(1500)),
        SOAP,
        50,
        SOFT_LABELS,
        augment=partial(apply_mixup, 0.2),
    ),
    "One graph": create_graph_problem(400, 150, SOAP, 200),
    "Cox, rare events": Problem(
        mlp((12,), (32, 32), 1),
        partial(load_survival_times, 4000, 0.05),
        SOAP,
        20,
        compute_cox_loss,
    ),
    "Ranked pairs in adjacent rows": Problem(
        mlp((20,), (64,), 1),
        partial(load_ranked_pairs, 800, 20),
        RMSPROP,
        25,
        compute_pair_loss,
        shuffle=False,
    ),
    "Summed loss": Problem(mlp((30,), (64,), 1), partial(load_clusters, 1000), "Adam", 80, SUMMED),
}
