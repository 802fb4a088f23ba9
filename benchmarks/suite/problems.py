"""The suite's problems. The default rule's constants are chosen on `TUNING` alone."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from benchmarks import data, models, runner

IMAGE = (28, 28, 1)
CONTEXT = 16
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model, its data and its budget.

    Attributes:
        sgd_rate: Where the search for SGD's rate begins, if SGD is tuned.
        xla: Whether to pass `jit_compile`. On a CPU it slows convolutions.
        pretrain: Fills in the model's frozen weights.
    """

    build: Callable[[], keras.Model]
    load: Callable[[], data.Data]
    steps: int
    loss: keras.losses.Loss | str = CROSS_ENTROPY
    sgd_rate: float | None = None
    batch: int = 128
    seeds: int = 1
    test_size: int = 5000
    xla: bool = False
    pretrain: Callable[[keras.Model], None] | None = None


def _one_hot_fashion() -> data.Data:
    return tuple((x, np.eye(10, dtype="float32")[y]) for x, y in data.fashion_mnist())


def _pixels() -> data.Data:
    return tuple((x.reshape(-1, 784),) * 2 for x, _ in data.fashion_mnist())


def _half_of_the_classes(parity: int) -> data.Data:
    return tuple((x[y % 2 == parity], y[y % 2 == parity] // 2) for x, y in data.fashion_mnist())


def _frozen_base() -> keras.Model:
    convolutions = [layers.Conv2D(16, 4, 3, activation="relu"), layers.Conv2D(24, 3, 2)]
    base = keras.Sequential([keras.Input(IMAGE), *convolutions, layers.ReLU(), layers.Flatten()])
    base.trainable = False
    head = [layers.Dense(64, "relu"), layers.Dropout(0.2), layers.Dense(5)]
    return keras.Sequential([keras.Input(IMAGE), base, *head])


def _pretrain_base(model: keras.Model) -> None:
    base = model.layers[0]
    base.trainable = True
    source = keras.Sequential([base, layers.Dense(5)])
    source.compile(keras.optimizers.Adam(0.003), CROSS_ENTROPY)
    source.fit(*_half_of_the_classes(1)[0], batch_size=128, epochs=2, verbose=0)
    base.trainable = False


def _mlp(widths: tuple[int, ...], activation: str = "relu") -> Callable[[], keras.Model]:
    return functools.partial(models.mlp, IMAGE, widths, 10, activation)


_text = functools.partial(data.characters, CONTEXT)
_fashion = data.fashion_mnist
LONG, SHORT = 1920, 800
_diamonds = {"size": 48000, "seed": 0}

TUNING = {
    "Logistic regression": Problem(_mlp(()), _fashion, LONG, sgd_rate=0.1),
    "N-I": Problem(_mlp((800,), "sigmoid"), _fashion, SHORT, sgd_rate=0.1, xla=True),
    "ReLU MLP": Problem(_mlp((512, 256)), _fashion, SHORT, sgd_rate=0.1, xla=True),
    "N-II": Problem(_mlp((1000, 500, 250), "tanh"), _one_hot_fashion, SHORT, "mse", 0.1, xla=True),
    "Deep MLP": Problem(_mlp((96,) * 8), _fashion, LONG, sgd_rate=0.03, xla=True),
    "Autoencoder": Problem(models.autoencoder, _pixels, LONG, "mse", 10.0, xla=True),
    "BatchNorm MLP": Problem(
        lambda: models.normalized_mlp(22, (64, 64), 5),
        lambda: data.diamond_cuts(**_diamonds),
        LONG,
        sgd_rate=0.1,
        xla=True,
    ),
    "Tabular regression": Problem(
        lambda: models.mlp((26,), (64, 64), 1),
        lambda: data.diamond_prices(**_diamonds),
        LONG,
        "mse",
        sgd_rate=0.03,
        xla=True,
    ),
    "CNN": Problem(lambda: models.cnn((8, 16)), _fashion, SHORT, sgd_rate=0.1),
    "ResNet": Problem(models.resnet, _fashion, SHORT, sgd_rate=0.1),
    "Fine-tuning": Problem(
        _frozen_base, lambda: _half_of_the_classes(0), LONG, sgd_rate=0.1, pretrain=_pretrain_base
    ),
    "LSTM": Problem(
        lambda: models.character_rnn(data.ALPHABET, CONTEXT), _text, SHORT, sgd_rate=1.0, xla=True
    ),
    "Transformer": Problem(
        lambda: models.transformer(data.ALPHABET, CONTEXT, 32, 2, 2),
        _text,
        SHORT,
        sgd_rate=0.3,
        xla=True,
    ),
}
HELD_OUT = {
    "Sayings, GRU": Problem(
        lambda: models.character_rnn(data.ALPHABET, 12, layers.GRU),
        lambda: data.saying_characters(12),
        20000,
        batch=32,
    ),
    "Source code, Transformer": Problem(
        lambda: models.transformer(data.ALPHABET, 32, 64, 2, 4),
        lambda: data.source_characters(32),
        6000,
        batch=16,
        test_size=1000,
    ),
    "Photograph": Problem(
        lambda: models.mlp((48,), (96,) * 3, 3), data.photograph, 3200, "mse", batch=256, seeds=3
    ),
    "Denoising": Problem(models.denoiser, data.noisy_patches, 1600, "mse", batch=16, seeds=3),
    "House sales": Problem(
        lambda: models.categorical_mlp((46, 16, 12), 3),
        data.house_sales,
        4800,
        "mse",
        batch=64,
        seeds=3,
    ),
    "Subjects of sayings": Problem(
        lambda: models.text_cnn(4000, 24, 43),
        lambda: data.saying_words(24, 4000),
        1600,
        batch=64,
        seeds=3,
    ),
}
PROBLEMS = TUNING | HELD_OUT


def batch_indices(size: int, batch: int, steps: int, seed: int) -> np.ndarray:
    """One row a step, from successive shuffles of the training set."""
    random = np.random.default_rng(seed)
    passes = [random.permutation(size) for _ in range(-(-batch * steps // size))]
    return np.concatenate(passes)[: batch * steps].reshape(steps, batch)


def save_initial_weights(problem: str, seed: int) -> dict:
    """Every optimizer starts from this file, on whichever backend it runs."""
    keras.utils.set_random_seed(seed)
    model = PROBLEMS[problem].build()
    if pretrain := PROBLEMS[problem].pretrain:
        pretrain(model)
    np.savez(runner.RUNS / f"{problem} {seed}.npz", *model.get_weights())
    return {"weights": model.count_params()}


def initial_weights(problem: str, seed: int) -> list[np.ndarray]:
    return list(np.load(runner.RUNS / f"{problem} {seed}.npz").values())
