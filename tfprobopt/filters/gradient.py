"""KFgrad: a Kalman filter on the gradient, which diffuses as the weights move (thesis ch. 8)."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.method import Method, Rates, step_against
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import (
    Tensors,
    all_finite,
    difference,
    mean_of,
    norm,
    select,
    zero,
    zeros,
    zeros_like,
)

SMOOTHING = 0.95


class Belief(NamedTuple):
    """The mean has a tensor for each weight. The rest do too, or are a single scalar each."""

    mean: Tensors
    variance: Tensors
    noise: Tensors
    diffusion: Tensors


def empty_belief(weights: Tensors, scalar: bool) -> Belief:
    spread = [zero()] if scalar else weights
    return zeros_like(Belief(weights, spread, spread, spread))


def gain(prior_variance: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """The weight of the new observation; 1 where both are certain."""
    return 1 - tf.math.divide_no_nan(noise, prior_variance + noise)


def correct(mean: tf.Tensor, observation: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """Eq. 123, in a form that returns the observation exactly at a gain of 1."""
    gain = tf.cast(gain, mean.dtype)
    return (1 - gain) * mean + gain * observation


def observe(
    belief: Belief,
    gradients: Tensors,
    noises: Tensors,
    distance: tf.Tensor,
    first: tf.Tensor,
    scalar: bool,
) -> tuple[Belief, tf.Tensor]:
    """One step of Algorithm 5, or of Algorithm 6 if `scalar`. Also returns the mean gain.

    Args:
        belief: The belief at the previous point; ignored if `first`.
        gradients: The batch's gradients.
        noises: The measured variances of those gradients.
        distance: How far the weights have moved since the previous point.
        first: Whether this is the first observation.
        scalar: Whether all weights share one variance.
    """
    residuals = [tf.square(y - mean) for y, mean in zip(gradients, belief.mean)]
    if scalar:
        residuals, noises = [mean_of(residuals)], [mean_of(noises)]

    updated, gains = Belief([], [], [], []), []
    for variance, noise, diffusion, measured, residual in zip(*belief[1:], noises, residuals):
        moved = tf.cast(distance, noise.dtype)
        noise = SMOOTHING * noise + (1 - SMOOTHING) * measured
        prior = variance + moved * tf.maximum(diffusion, 0)
        gains.append(gain(prior, noise))
        # The part of the residual that neither uncertainty explains is put down to diffusion.
        learned = SMOOTHING * diffusion + (1 - SMOOTHING) * (residual - variance - noise) / moved
        updated.variance.append((1 - gains[-1]) * prior)
        updated.noise.append(noise)
        updated.diffusion.append(tf.where(moved > 0, learned, diffusion))
    shared = gains * len(gradients) if scalar else gains
    updated.mean.extend(map(correct, belief.mean, gradients, shared))

    mean = [(1 - SMOOTHING) * gradient for gradient in gradients]
    initial = Belief(mean, noises, noises, [100 * noise for noise in noises])
    first_gain = tf.constant(1 - SMOOTHING, tf.float64)
    return select(first, (initial, first_gain), (updated, mean_of(gains)))


class State(NamedTuple):
    belief: Belief
    distance: tf.Tensor  # of the latest step
    gain: tf.Tensor
    steps: tf.Tensor


@dataclasses.dataclass(frozen=True)
class FilteredDescent(Method):
    """w -= learning_rate·m, where m is the belief's mean."""

    scalar: bool
    needs = Needs.GRADIENT_NOISE
    update = compiled(Method.update)

    def init(self, weights: Tensors) -> State:
        return zeros(State, belief=empty_belief(weights, self.scalar))

    def descend(self, state: State, measurement: Measurement, rates: Rates) -> tuple:
        observed = measurement.applied, measurement.gradient_noise
        first = tf.equal(state.steps, 0)
        belief, gain = observe(state.belief, *observed, state.distance, first, self.scalar)
        moved = step_against(measurement.written, belief.mean, rates)
        distance = norm(difference(moved, measurement.written))
        finite = all_finite([measurement.loss, distance, belief[1:]])
        # Until the weights have moved the filter starts afresh: zero gradients give it no scale.
        return moved, State(belief, distance, gain, state.steps + tf.sign(distance)), finite

    def logs(self, state: State) -> dict[str, tf.Tensor]:
        return {"kalman_gain": state.gain}


def full_covariance_update(
    mean: tf.Tensor,
    covariance: tf.Tensor,
    gradient: tf.Tensor,
    noise: tf.Tensor,
    diffusion: tf.Tensor,
    distance: tf.Tensor | float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """One step of the full filter (Eq. 121 and 122), for problems of a few thousand weights.

    Args:
        mean: The belief's mean at the previous point, of shape (N,).
        covariance: Its covariance, (N, N).
        gradient: The gradient observed at the new point, (N,).
        noise: The covariance of that observation, (N, N). It may be singular.
        diffusion: The covariance that the gradient gains per unit of distance, (N, N).
        distance: The length of the step.

    Returns:
        The new mean and covariance.
    """
    prior = covariance + distance * diffusion
    trust = noise @ tf.linalg.pinv(prior + noise)  # one minus the gain
    posterior = trust @ prior
    mean = gradient - tf.linalg.matvec(trust, gradient - mean)
    return mean, (posterior + tf.transpose(posterior)) / 2
