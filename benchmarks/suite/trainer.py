"""Trains one compiled model from several starts, so that it is traced only once."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from benchmarks.data import Data
from benchmarks.suite.problems import Problem, batch_indices

STEPS_PER_EXECUTION = 20
# The shares of a run after which its test loss is read.
CHECKPOINTS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0]


@functools.cache
def _tensors(load: Callable[[], Data], test_size: int) -> tuple:
    """Traced functions keep their data alive, so all of them share one copy."""
    train, (x, y) = load()
    return tuple(map(tf.constant, train)), (x[:test_size], y[:test_size])


class Trainer:
    def __init__(self, problem: Problem, optimizer: keras.Optimizer) -> None:
        self._problem = problem
        (self._x, self._y), self._test = _tensors(problem.load, problem.test_size)
        keras.utils.set_random_seed(0)
        self.model = self._problem.build()
        self.model.compile(
            optimizer,
            self._problem.loss,
            jit_compile=self._problem.xla,
            steps_per_execution=STEPS_PER_EXECUTION,
        )
        optimizer.build(self.model.trainable_variables)
        self._fresh = [(v, v.numpy()) for v in optimizer.variables + self.model.variables]
        self._predict = tf.function(lambda x: self.model(x, training=False))

    def reset(self, weights: list[np.ndarray]) -> None:
        for variable, value in self._fresh:
            variable.assign(value)
        self.model.set_weights(weights)

    def compile_seconds(self) -> float:
        """The time of the first call of the train function, less that of the second."""
        self.model.make_train_function()
        batches = self._batches(0)
        first, second = (self._timed_steps(batches, STEPS_PER_EXECUTION) for _ in range(2))
        return first - second

    def turns(self, seed: int) -> Iterator[float]:
        """Trains on from where `reset` left the model. Yields the seconds to each checkpoint."""
        self.model.make_train_function()
        batches, marks = self._batches(seed), [round(c * self._problem.steps) for c in CHECKPOINTS]
        for first, last in zip([0, *marks], marks):
            calls = last // STEPS_PER_EXECUTION - first // STEPS_PER_EXECUTION
            yield self._timed_steps(batches, calls * STEPS_PER_EXECUTION)

    def train(self, seed: int) -> float:
        """Returns the final test loss."""
        list(self.turns(seed))
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        return self.test_loss()

    def refresh_moving_statistics(self, seed: int) -> None:
        if any(isinstance(layer, keras.layers.BatchNormalization) for layer in self.model.layers):
            for x, _ in itertools.islice(self._batches(seed), 50):
                self.model(x, training=True)

    def test_loss(self) -> float:
        y = self._test[1]
        losses = keras.losses.get(self._problem.loss)(
            y[:, None] if y.ndim == 1 else y, self._predictions()
        )
        loss = float(np.mean(losses))
        return loss if math.isfinite(loss) else math.inf

    def test_error(self) -> float:
        """For one-hot targets, or for a single logit."""
        y, outputs = self._test[1], self._predictions()
        wrong = outputs.argmax(1) != y.argmax(1) if y.ndim > 1 else (outputs[:, 0] > 0) != y
        return float(wrong.mean())

    def _gather(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(self._x, rows), tf.gather(self._y, rows)

    def _predictions(self) -> np.ndarray:
        x = self._test[0]
        return np.concatenate([self._predict(x[i : i + 500]) for i in range(0, len(x), 500)])

    def _batches(self, seed: int) -> Iterator:
        indices = batch_indices(len(self._x), self._problem.batch, self._problem.steps, seed)
        return iter(tf.data.Dataset.from_tensor_slices(indices).map(self._gather))

    def _timed_steps(self, batches: Iterator, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps // STEPS_PER_EXECUTION):
            self.logs = self.model.train_function(batches)
        return time.perf_counter() - start
