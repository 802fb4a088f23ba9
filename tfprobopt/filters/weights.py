"""AdaBayes: a Kalman filter on each weight (Aitchison, 2020).

The paper works with the summed loss and the posterior variance S. Here gradients are of the mean
loss and a weight's *rate* is S times the batch size, which stays valid when that size changes.
"""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.method import Method, Rates
from tfprobopt.moments import Measurement
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import Tensors, dot, zeros, zeros_like


class State(NamedTuple):
    momenta: Tensors
    spreads: Tensors  # the filtered rates, or for the fixed point the mean squared gradients
    steps: tf.Tensor
    mean_size: tf.Tensor


@dataclasses.dataclass(frozen=True)
class WeightFilter(Method):
    """w -= rate·momentum. `sgd_ratio` is the rate for small gradients, over `learning_rate`."""

    sgd_ratio: float
    beta_1: float
    update = compiled(Method.update)

    def init(self, weights: Tensors) -> State:
        return zeros(State, momenta=zeros_like(weights), spreads=zeros_like(weights))

    def descend(self, state: State, measurement: Measurement, rates: Rates) -> tuple:
        steps, size = state.steps + 1, tf.cast(measurement.size, tf.float64)
        mean_size = state.mean_size + (size - state.mean_size) / tf.minimum(steps, 100)
        moved, after, gradients = [], State([], [], steps, mean_size), measurement.applied
        for weight, gradient, momentum, spread, decay in zip(
            measurement.written, gradients, state.momenta, state.spreads, rates.decays
        ):
            eta, batch = (tf.cast(value, weight.dtype) for value in (rates.learning_rate, size))
            momentum += (1 - self.beta_1) * (gradient - momentum)
            spread = self.observe(spread, gradient, steps, eta, batch)
            weight -= self.rate(spread, steps, eta, batch) * _debiased(momentum, self.beta_1, steps)
            moved.append(weight - eta * decay * weight)
            after.momenta.append(momentum)
            after.spreads.append(spread)
        return moved, after, tf.math.is_finite(measurement.loss + dot(gradients, gradients))

    def observe(self, spread: Any, gradient: Any, steps: Any, eta: Any, size: Any) -> tf.Tensor:
        """Relaxes the rate towards the prior's, and conditions it on the gradient."""
        rate = tf.where(steps > 1, spread, self.sgd_ratio * eta)
        rate -= (self.sgd_ratio * eta - rate) * tf.math.expm1(-eta * size / self.sgd_ratio)
        return rate / (1 + rate * size * tf.square(gradient))

    def rate(self, spread: Any, steps: Any, eta: Any, size: Any) -> tf.Tensor:
        return spread


@dataclasses.dataclass(frozen=True)
class FixedPointFilter(WeightFilter):
    beta_2: float
    epsilon: float

    def observe(self, spread: Any, gradient: Any, steps: Any, eta: Any, size: Any) -> tf.Tensor:
        return spread + (1 - self.beta_2) * (tf.square(gradient) - spread)

    def rate(self, spread: Any, steps: Any, eta: Any, size: Any) -> tf.Tensor:
        """The rate at which the filter would settle for gradients of this mean square."""
        half, square = 0.5 / self.sgd_ratio, _debiased(spread, self.beta_2, steps)
        return eta / (half + tf.sqrt(half**2 + square + self.epsilon / size**2))


def _debiased(mean: tf.Tensor, decay: float, steps: tf.Tensor) -> tf.Tensor:
    return mean * tf.cast(1 / (1 - decay**steps), mean.dtype)
