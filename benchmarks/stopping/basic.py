"""Tuning problems on common models and kinds of data."""

from functools import partial

from keras import layers

from benchmarks import data, models
from benchmarks.stopping import networks, tasks
from benchmarks.stopping.problem import BINARY, Problem

IMAGE = (14, 14, 1)
SUBJECTS = ["computers", "politics", "science", "men-women"]
SOAP, RMSPROP, SGD = "search SOAP", "search RMSprop", "search SGD"


def mlp(shape: tuple, widths: tuple, outputs: int, activation: str = "relu") -> partial:
    return partial(models.mlp, shape, widths, outputs, activation)


def fashion(size: int, wrong: float = 0.0) -> partial:
    return partial(tasks.fashion, size, wrong=wrong)


_cnn = partial(models.cnn, (8, 16), (64,), IMAGE)
_sayings = partial(tasks.sayings, SUBJECTS, 1600)

BASIC = {
    "WDBC, logistic": Problem(mlp((495,), (), 1), data.wdbc, SGD, 100, BINARY),
    "Diabetes": Problem(mlp((10,), (64, 64), 1), partial(tasks.diabetes, 250), "Adam", 60, "mse"),
    "Friedman": Problem(mlp((10,), (64, 64), 1), partial(tasks.friedman, 500), SOAP, 50, "mse"),
    "Pure noise": Problem(mlp((20,), (16,), 1), partial(tasks.noise, 600), "Adam", 80, "mse"),
    "Fashion": Problem(mlp(IMAGE, (256, 128), 10), fashion(1000), "RMSprop", 50),
    "Fashion, 30% wrong": Problem(mlp(IMAGE, (256,), 10), fashion(300, 0.3), RMSPROP, 40),
    "Fashion, large set": Problem(mlp(IMAGE, (128,), 10), fashion(20000), SOAP, 15, batch=128),
    "Fashion, logistic": Problem(mlp(IMAGE, (), 10), fashion(10000), "Adam", 20, batch=128),
    "Fashion, CNN": Problem(_cnn, fashion(1500), RMSPROP, 40),
    "Fashion, float16": Problem(
        mlp(IMAGE, (32,), 10), fashion(800, 0.2), "AdamW", 40, policy="mixed_float16"
    ),
    "Digits": Problem(mlp((64,), (128,), 10), partial(tasks.digits, 500), "SGD, cosine", 80),
    "Multi-label, weighted": Problem(
        mlp((40,), (128,), 8), partial(tasks.weighted_topics, 1000), SGD, 30, BINARY
    ),
    "Two outputs, L2": Problem(
        networks.two_heads,
        partial(tasks.cut_and_weight, 2000),
        "SGD, cosine",
        50,
        (Problem.loss, "mse"),
        64,
    ),
    "Lagging BatchNorm": Problem(
        partial(networks.lagging_normalization, 22, 5),
        partial(data.diamond_cuts, 600),
        "Adam",
        100,
        batch=64,
    ),
    "Parity, a plateau": Problem(
        mlp((12,), (24,), 1, "tanh"), partial(tasks.parity, 3, 2000), "Adam", 120, BINARY, 64
    ),
    "Characters, LSTM": Problem(
        partial(models.character_rnn, data.ALPHABET, 16),
        partial(tasks.characters, 400),
        "AdamW",
        60,
    ),
    "Bag of words": Problem(partial(networks.bag_of_words, 4), _sayings, RMSPROP, 15),
    "ResNet-18, fine-tuned": Problem(
        networks.resnet_18, partial(tasks.coloured, 800, 32), RMSPROP, 6
    ),
    "MiniLM, fine-tuned": Problem(
        networks.minilm, partial(tasks.tokenized_sayings, 480), RMSPROP, 3, batch=16
    ),
    "Left padding": Problem(
        partial(networks.bag_of_words, 4, masked=True),
        _sayings,
        "Adam",
        50,
        prepare=tasks.padded_on_the_left,
    ),
    "Sparse words": Problem(
        lambda: networks.stack((5000,), layers.Dense(16, "relu"), layers.Dense(4), sparse=True),
        _sayings,
        "Adam",
        25,
        prepare=tasks.as_sparse_counts,
    ),
    "Ratings": Problem(
        partial(networks.recommender, 300, 200),
        partial(tasks.ratings, 300, 200, 8000),
        RMSPROP,
        25,
        "mse",
        128,
    ),
    "0.5% positives": Problem(
        mlp((20,), (64,), 1),
        partial(tasks.rare, 0.005, 12000),
        "Adam",
        30,
        BINARY,
        128,
        class_weight={0: 0.5, 1: 100.0},
    ),
    "Four copies": Problem(
        mlp(IMAGE, (128,), 10), partial(tasks.copied, fashion(800, 0.2), 4, 0.0), "Adam", 30
    ),
    "Near copies": Problem(
        mlp(IMAGE, (128,), 10), partial(tasks.copied, fashion(600, 0.2), 4, 0.05), SOAP, 15
    ),
    "Overlapping windows": Problem(
        mlp((48,), (64, 64), 1), partial(tasks.drifting_season, 1500), RMSPROP, 40, "mse", 64
    ),
    "Slight augmentation": Problem(
        mlp(IMAGE, (128,), 10), fashion(800, 0.2), SGD, 40, augment=tasks.jittered
    ),
    "Shifts and flips": Problem(_cnn, fashion(1000), SOAP, 50, augment=tasks.shift_and_flip),
    "Fashion, crops and brightness": Problem(
        partial(models.cnn, (16, 32), (64,)),
        partial(fashion(1500, 0.1), side=28),
        "Adam",
        40,
        augment=tasks.cropped_and_brightened,
    ),
    "Quantiles": Problem(
        mlp((26,), (64, 64), 3),
        partial(data.diamond_prices, 800),
        SOAP,
        50,
        networks.pinball(0.1, 0.5, 0.9),
    ),
    "Gaussian likelihood": Problem(
        mlp((10,), (64, 64), 2),
        partial(tasks.friedman, 800),
        "Adam",
        60,
        networks.gaussian_likelihood,
    ),
    "Poisson": Problem(
        lambda: networks.stack((15,), layers.Dense(64, "relu"), layers.Dense(1, "exponential")),
        partial(tasks.counts, 1500),
        RMSPROP,
        30,
        "poisson",
    ),
    "Contrastive": Problem(
        partial(networks.TwoTowers, mlp((98,), (128,), 16)),
        partial(tasks.halves, 768),
        "Adam",
        60,
        None,
    ),
    "VAE": Problem(
        partial(networks.VAE, 196, 128, 8),
        partial(tasks.inputs_only, lambda seed: data.take(tasks.fashion(400, seed), slice(800))),
        RMSPROP,
        80,
        None,
    ),
}
