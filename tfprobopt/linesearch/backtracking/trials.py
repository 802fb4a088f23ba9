"""One search along one line (App. D), advanced by one evaluation at a time.

Positions are in units of the first trial step. Values and slopes are scaled so that the line
starts at value 0 with slope -1.
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch import surrogate as wiener
from tfprobopt.linesearch.wolfe import Conditions, wolfe_probability

# The start and seven trials. An eighth evaluation may return to the best of them.
CAPACITY = 8
_RETREAT = 0.01


class Trials(NamedTuple):
    """A search that waits for the evaluation at `position`, and accepts it unseen if `settled`."""

    observations: wiener.Observations
    position: tf.Tensor
    extension: tf.Tensor
    settled: tf.Tensor


def begin(value_noise: tf.Tensor, slope_noise: tf.Tensor) -> Trials:
    """Starts a search whose scaled observations have the given variances."""
    zeros, one = tf.zeros(CAPACITY, tf.float64), tf.ones((), tf.float64)
    slopes = -tf.one_hot(0, CAPACITY, dtype=tf.float64)
    observations = wiener.Observations(
        zeros, zeros, slopes, tf.constant(1), value_noise, slope_noise
    )
    return Trials(observations, position=one, extension=one, settled=tf.constant(False))


def observe(
    state: Trials, value: tf.Tensor, slope: tf.Tensor, conditions: Conditions
) -> tuple[Trials, tf.Tensor]:
    """Takes the evaluation at `state.position`, and says whether it is accepted.

    If it is not, the search that is returned waits at the next position.
    """
    observations = state.observations.append(state.position, value, slope)
    state = state._replace(observations=observations)

    def judge(size: int) -> tf.Tensor:
        surrogate = wiener.condition(observations.head(size))
        return wolfe_probability(surrogate, state.position, conditions).both

    # Nearly every search ends at its first trial, which needs only a 4 × 4 factorisation.
    both = tf.cond(observations.count <= 2, lambda: judge(2), lambda: judge(CAPACITY))
    return tf.cond(
        state.settled | (both > conditions.threshold),
        lambda: (state, tf.constant(True)),
        lambda: _go_on(state, conditions),
    )


def _go_on(state: Trials, conditions: Conditions) -> tuple[Trials, tf.Tensor]:
    observations = state.observations
    surrogate = wiener.condition(observations)
    minima, found = wiener.cubic_minima(surrogate)
    beyond = tf.reduce_max(observations.positions) + state.extension

    # One pass over the visited points and the candidates.
    points = tf.concat([observations.positions, minima, [beyond]], 0)
    mean, covariance = wiener.predict(surrogate, points[:, None])
    values, start_slope = mean[:, 0], mean[0, 1]
    probability = wolfe_probability(surrogate, points, conditions).both
    visited, offered = slice(CAPACITY), slice(CAPACITY, None)

    lowest = -tf.reduce_max(_masked(-values[visited], observations.used))
    improvement = wiener.expected_improvement(values, covariance[:, 0, 0], lowest)
    scores = (improvement * probability)[offered]
    candidate = _best(points[offered], scores, tf.concat([found, [True]], 0))

    trials = observations.used & (observations.positions > 0)
    acceptable = trials & (probability[visited] > conditions.threshold)
    exhausted = observations.count >= CAPACITY
    revisit = exhausted | tf.reduce_any(acceptable)
    best_trial = _best(points[visited], -values[visited], tf.where(exhausted, trials, acceptable))

    broken = ~tf.math.is_finite(start_slope)
    uphill = broken | (~exhausted & ~found[0] & (start_slope > 0))
    retreat = _RETREAT * -tf.reduce_max(_masked(-observations.positions, trials))

    position = tf.where(uphill, retreat, tf.where(revisit, best_trial, candidate))
    extension = tf.where(tf.equal(position, beyond), 2 * state.extension, state.extension)
    settled = uphill | revisit
    accepted = settled & tf.equal(position, state.position)
    return Trials(observations, position, extension, settled), accepted


def _masked(scores: tf.Tensor, eligible: tf.Tensor) -> tf.Tensor:
    return tf.where(eligible, scores, tf.constant(-float("inf"), tf.float64))


def _best(points: tf.Tensor, scores: tf.Tensor, eligible: tf.Tensor) -> tf.Tensor:
    return tf.gather(points, tf.argmax(_masked(scores, eligible)))
