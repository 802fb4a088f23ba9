"""How a peer's learning rate is chosen, and the schedules under which it runs."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

RUNG = math.sqrt(10)


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """`shape` maps the share of the run that is done to the share of the peak.

    Assigning `peak` or `steps` needs no new trace.
    """

    def __init__(self, shape: Callable[[tf.Tensor], tf.Tensor], steps: int = 1) -> None:
        self._shape, self.peak, self.steps = shape, tf.Variable(0.0), tf.Variable(float(steps))

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self.peak * self._shape((tf.cast(step, tf.float32) + 0.5) / self.steps)


def cosine(done: tf.Tensor) -> tf.Tensor:
    return (1 + tf.cos(math.pi * done)) / 2


def warm_cosine(done: tf.Tensor) -> tf.Tensor:
    return tf.minimum(done / 0.05, cosine(tf.maximum(done - 0.05, 0) / 0.95))


def warm_linear(done: tf.Tensor) -> tf.Tensor:
    return tf.minimum(done / 0.1, (1 - done) / 0.9)


def best_rate(train: Callable[[float, int], float], middle: float, seeds: list[int]) -> dict:
    """The first seed's test loss picks the rate. A grid of three grows until that is inside it."""
    losses = {rung: train(middle * RUNG**rung, seeds[0]) for rung in (-1, 0, 1)}
    while (best := min(losses, key=losses.get)) in (min(losses), max(losses)):
        rung = best + np.sign(best).item()
        losses[rung] = train(middle * RUNG**rung, seeds[0])
    rate, grid = middle * RUNG**best, [(middle * RUNG**r, losses[r]) for r in sorted(losses)]
    others = [train(rate, seed) for seed in seeds[1:]]
    return {"losses": [losses[best], *others], "rate": rate, "grid": grid}
