"""The probability that a point satisfies the Wolfe conditions (thesis §7.4)."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfprobopt.linesearch.surrogate import Observations, Surrogate, predict, prior_covariance
from tfprobopt.ops.normal import bivariate_normal_cdf, normal_cdf

_NOISE_FREE = 1e-9


class Conditions(NamedTuple):
    """What an acceptable point t satisfies, with probability above `threshold` if there is one.

    Decrease: F(t) <= F(0) + c1·t·F'(0) + slack. Curvature, unless `c2` is None:
    |F'(t)| <= c2·|F'(0)|.
    """

    c1: float
    c2: float | None
    threshold: float | None
    slack: tf.Tensor | float = 0.0


class WolfeProbability(NamedTuple):
    both: tf.Tensor
    decrease: tf.Tensor


def first_trial_decrease(observations: Observations, conditions: Conditions) -> tf.Tensor:
    """`wolfe_probability(...).decrease` at t = 1, given only the observations at 0 and 1.

    Conditioning on one number at a time needs no matrix, and so works element by element.
    """
    # The four observations, and then the condition's linear map of the same four.
    maps = np.r_[np.eye(4), [[1, -1, conditions.c1, 0]]]
    with tf.init_scope():
        prior = maps @ prior_covariance(*tf.constant([[0, 1]] * 2, tf.float64)).numpy() @ maps.T
    covariance = prior.tolist()
    values, slopes = tf.unstack(observations.values), tf.unstack(observations.slopes)
    residuals = [*values, *slopes, -conditions.slack]
    for i, noise in enumerate([observations.value_noise] * 2 + [observations.slope_noise] * 2):
        precision = 1 / (covariance[i][i] + noise)
        for j in range(i + 1, 5):
            gain = covariance[i][j] * precision
            residuals[j] -= gain * residuals[i]
            for k in range(j, 5):
                covariance[j][k] -= gain * covariance[i][k]
    score = -residuals[4] * tf.math.rsqrt(tf.maximum(covariance[4][4], 1e-30))
    return tf.where(tf.math.is_nan(score), tf.zeros_like(score), normal_cdf(score))


def wolfe_probability(
    surrogate: Surrogate, positions: tf.Tensor, conditions: Conditions
) -> WolfeProbability:
    """Evaluates the conditions at each of `positions`; 0 where the surrogate is broken."""
    zero, one = tf.zeros_like(positions), tf.ones_like(positions)
    mean, covariance = predict(surrogate, tf.stack([zero, positions], -1))

    def covariance_of(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(left[..., :, None] * covariance * right[..., None, :], [-2, -1])

    # Each condition says that a linear map of [F(0), F(t), F'(0), F'(t)] is positive.
    decrease = tf.stack([one, -one, conditions.c1 * positions, zero], -1)
    decrease_variance = covariance_of(decrease, decrease)
    decrease_deviation = tf.sqrt(tf.maximum(decrease_variance, 1e-30))
    decrease_score = (tf.reduce_sum(decrease * mean, -1) + conditions.slack) / decrease_deviation
    intact = tf.reduce_all(tf.math.is_finite(mean), -1) & ~tf.math.is_nan(decrease_score)
    decreases = tf.where(intact, normal_cdf(decrease_score), zero)
    if conditions.c2 is None:
        return WolfeProbability(decreases, decreases)

    curvature = tf.stack([zero, zero, -conditions.c2 * one, one], -1)
    curvature_mean = tf.reduce_sum(curvature * mean, -1)
    curvature_variance = covariance_of(curvature, curvature)
    curvature_deviation = tf.sqrt(tf.maximum(curvature_variance, 1e-30))
    correlation = tf.clip_by_value(
        covariance_of(decrease, curvature) / (decrease_deviation * curvature_deviation), -1.0, 1.0
    )
    both = bivariate_normal_cdf(decrease_score, curvature_mean / curvature_deviation, correlation)
    start_slope = tf.abs(mean[..., 2]) + 2 * tf.sqrt(tf.maximum(covariance[..., 2, 2], 0.0))
    excess = (curvature_mean - 2 * conditions.c2 * start_slope) / curvature_deviation
    too_steep = bivariate_normal_cdf(decrease_score, excess, correlation)
    # App. D drops the upper limit where the belief is certain.
    certain = (decrease_variance <= _NOISE_FREE) & (curvature_variance <= _NOISE_FREE)
    both = tf.where(certain, both, tf.maximum(both - too_steep, 0.0))
    return WolfeProbability(tf.where(intact, both, zero), decreases)
