"""The experiments of chapters 7 to 9."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn import datasets

import tfprobopt
from benchmarks import data, models, quasi_newton
from benchmarks.suite.problems import Problem
from benchmarks.suite.trainer import Trainer
from tfprobopt.filters import gradient as gradient_filter
from tfprobopt.ops.tensors import flatten, unflatten


def _small_images() -> data.Data:
    return tuple((x, np.eye(10, dtype="float32")[y]) for x, y in data.small_fashion())


def _squared_error(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(outputs - targets), -1) / 2


def _wdbc() -> data.Data:
    return data.split(*datasets.load_breast_cancer(return_X_y=True), 400, 0)


# N-II with a quarter of the inputs and of the units in each layer.
_NETWORK = functools.partial(models.mlp, (196,), (250, 125, 62), 10, "tanh")
PROBLEMS = {
    "N-II": Problem(_NETWORK, _small_images, 0, _squared_error, xla=True),
    "WDBC": Problem(
        lambda: models.mlp((30,), (), 1), _wdbc, 0, keras.losses.BinaryCrossentropy(True), xla=True
    ),
}
OPTIMIZERS: dict[str, Any] = {
    "SGD": keras.optimizers.SGD,
    "line search": lambda rate, **options: tfprobopt.ProbLineSearchSGD(
        rule="published", initial_step_size=rate, **options
    ),
    # A tenth of the rate makes its steps as long as the others'.
    "momentum": lambda rate: keras.optimizers.SGD(rate / 10, momentum=0.9),
    "KFgrad, scalar": tfprobopt.KFGrad,
    "KFgrad, diagonal": lambda rate: tfprobopt.KFGrad(rate, "diagonal"),
}


def train(
    problem: str,
    optimizer: str,
    rate: float,
    batch: int,
    steps: int,
    seeds: list[int],
    **options: float,
) -> dict:
    """Means over the seeds. A run that diverges counts with the error of its NaN outputs."""
    sized = dataclasses.replace(PROBLEMS[problem], batch=batch, steps=steps)
    trainer = Trainer(sized, OPTIMIZERS[optimizer](rate, **options))
    errors, evaluations = [], []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        trainer.reset(PROBLEMS[problem].build().get_weights())
        try:
            trainer.train(seed)
        except FloatingPointError:
            errors.append(1.0)
            continue
        errors.append(trainer.test_error())
        evaluations.append(float(trainer.logs.get("evaluations_per_search", 1)))
    return {"error": float(np.mean(errors)), "evaluations": float(np.mean(evaluations or [1]))}


@tf.function(jit_compile=True, autograph=False)
def _descend_rosenbrock(noises: tf.Tensor, variance: float, rate: float, filtered: bool) -> Any:
    belief = gradient_filter.empty_belief([tf.zeros(2, tf.float64)], scalar=False)

    def step(state: tuple, noise: tf.Tensor) -> tuple:
        point, moved, belief = state
        x, y = tf.unstack(point)
        gradient = tf.stack([-400 * x * (y - x**2) - 2 * (1 - x), 200 * (y - x**2)])
        gradient += tf.sqrt(variance) * noise
        belief, _ = gradient_filter.observe(
            belief, [gradient], [variance + 0 * noise], moved, tf.equal(moved, 0), False
        )
        change = rate * (belief.mean[0] if filtered else gradient)
        return point - change, tf.norm(change), belief

    start = tf.constant([-1.2, 1.0], tf.float64), tf.zeros((), tf.float64), belief
    x, y = tf.unstack(tf.foldl(step, noises, start)[0])
    return 100 * (y - x**2) ** 2 + (1 - x) ** 2


def rosenbrock(variance: float, rate: float, filtered: bool) -> dict:
    """The mean logarithm of the true loss after 10,000 noisy gradients, over 100 restarts."""
    settings = *tf.constant([variance, rate], tf.float64), filtered
    noises = np.random.default_rng(0).normal(size=(100, 10_000, 2))
    losses = [float(_descend_rosenbrock(tf.constant(noise), *settings)) for noise in noises]
    return {"log loss": float(np.log10(np.nan_to_num(losses, nan=np.inf)).mean())}


def full_batch(method: str, seed: int) -> dict:
    """The lowest training loss on 1,000 images within 200 evaluations."""
    (x, y), _ = _small_images()
    keras.utils.set_random_seed(seed)
    start = list(map(tf.constant, _NETWORK().get_weights()))

    def loss(vector: tf.Tensor) -> tf.Tensor:
        hidden, weights = x[:1000], unflatten(vector, start)
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2]):
            hidden = tf.tanh(hidden @ kernel + bias)
        value = tf.reduce_mean(_squared_error(y[:1000], hidden @ weights[-2] + weights[-1]))
        return tf.cast(value, vector.dtype)

    return {"loss": np.nanmin(quasi_newton.METHODS[method](loss, flatten(start).numpy(), 0, 200))}
