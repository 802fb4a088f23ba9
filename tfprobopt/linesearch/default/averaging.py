"""Schedule-free interpolation (Defazio et al., 2024), with an average that notices when it lags.

z takes the steps, x is its average, and y = x + m·(z - x).
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.ops.tensors import mix

# Where a batch is evaluated: at the trial point y, at the average x, or at the safe weights.
AT_TRIAL, AT_AVERAGE, AT_SAFE = 0.0, 1.0, 2.0


class State(NamedTuple):
    points: tf.Tensor  # k, the number in the average
    interpolation: tf.Tensor  # m
    z_factor: tf.Tensor  # z - x over y - x
    trial_slope: tf.Tensor  # the running mean of the slope along z - x, at y
    lag: tf.Tensor  # the running mean of the checks' results
    lag_square: tf.Tensor

    @property
    def recency(self) -> tf.Tensor:
        """c, the newest point's weight. The average spans about the last third of its points."""
        return 3 / (self.points + 3)

    @property
    def share(self) -> tf.Tensor:
        """How far the next y lies from the present x towards the next z."""
        return mix(self.interpolation, 1.0, self.recency)


class Target(NamedTuple):
    """The next y is x + offset_factor·(y - x) - length·boost·direction."""

    offset_factor: tf.Tensor
    length: tf.Tensor
    place: tf.Tensor  # of the next evaluation
    headroom: tf.Tensor  # the largest boost that the bound allows


class Move(NamedTuple):
    fraction: tf.Tensor  # of the way from x to y
    retreat: tf.Tensor  # whether both return to the safe weights instead
    safe: tf.Tensor  # whether the new x becomes the safe weights


def include(state: State, usable: tf.Tensor) -> tuple[State, tf.Tensor]:
    """Returns the average with the new z if `usable`, and how far x moves towards y for that."""
    fraction = tf.where(usable, state.recency / state.share, 0.0)
    z_factor = 1 / tf.where(usable, state.interpolation, state.share)
    points = state.points + tf.cast(usable, tf.float64)
    return state._replace(points=points, z_factor=z_factor), fraction


def observe_trial(constants: Constants, state: State, slope: tf.Tensor) -> State:
    return state._replace(trial_slope=mix(state.trial_slope, slope, constants.slope_rate))


def check(constants: Constants, state: State, slope: tf.Tensor) -> tuple[State, tf.Tensor]:
    """Takes the slope along z - x at x, and returns the share of the average that is still good.

    With the slope at y it places the minimum on the line from x to y. That is at x if y only adds
    noise, and at y if the optimum moves. A check is positive beyond a third of the way.
    """
    result = -(slope + state.trial_slope / 2)
    lag = mix(state.lag, result, constants.check_rate)
    square = mix(state.lag_square, result**2, constants.check_rate)
    excess = tf.math.divide_no_nan(lag, tf.sqrt(square)) - constants.lag_threshold
    kept = tf.exp(-constants.lag_gain * tf.maximum(excess, 0.0))
    return state._replace(points=kept * state.points, lag=lag, lag_square=square), kept
