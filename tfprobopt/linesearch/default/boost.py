"""A factor of at least 1 on each weight tensor's step, from what the next batch makes of it.

The descent b is measured on the batch that made the direction, so it counts each example's effect
on itself. The next batch's slope s along the same direction is the effect on other examples. For
noise that spreads over R directions, s is about b/√R. In a large network R is in the hundreds, and
a step that is sized by b hardly changes the function.
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.ops.tensors import mix, zeros


class State(NamedTuple):
    """Slopes are in units of b. Vectors have an element for each weight tensor."""

    count: tf.Tensor  # type: ignore[assignment]
    descent: tf.Tensor  # b of the step under way
    total_square: tf.Tensor  # the running mean of s², which is 1/R
    coherence: tf.Tensor  # that of (Σ sₗ/rms sₗ)²: the number of tensors, or up to its square
    squares: tf.Tensor  # the running means of sₗ²
    agreement: tf.Tensor  # the logarithms of the factors that agreement has earned
    logarithms: tf.Tensor  # of the whole factors


def init(tensors: int) -> State:
    vector = tf.zeros(tensors, tf.float64)
    return zeros(State, squares=vector, agreement=vector, logarithms=vector)


def observe(constants: Constants, state: State, descents: tf.Tensor, descent: tf.Tensor) -> State:
    """Takes what this batch finds left of each tensor's latest descent, and its own descent."""
    slopes = tf.math.divide_no_nan(descents, tf.sqrt(state.descent * tf.maximum(descent, 0.0)))
    measured = tf.cast((state.descent > 0) & (descent > 0), tf.float64)
    count = state.count + measured
    rate = measured * tf.maximum(1 / tf.maximum(count, 1.0), constants.boost_rate)
    total_square = mix(state.total_square, tf.reduce_sum(slopes) ** 2, rate)
    squares = mix(state.squares, slopes**2, rate)
    standard = tf.math.divide_no_nan(slopes, tf.sqrt(squares))
    coherence = mix(state.coherence, tf.reduce_sum(standard) ** 2, rate)

    spread = tf.math.log(_for_spread(constants, count, total_square, coherence, squares))
    # A tensor whose direction still descends on the next batch has stopped short.
    gain = constants.agreement_gain * measured * (standard - constants.least_agreement)
    room = tf.math.log(tf.constant(constants.most_boost, tf.float64)) - spread
    agreement = tf.clip_by_value(state.agreement + gain, 0.0, room)
    descent = tf.maximum(descent, 0.0)
    return State(count, descent, total_square, coherence, squares, agreement, spread + agreement)


def _for_spread(
    constants: Constants,
    count: tf.Tensor,
    total_square: tf.Tensor,
    coherence: tf.Tensor,
    squares: tf.Tensor,
) -> tf.Tensor:
    """Gives each tensor an equal share of the wanted slope, as far as R allows."""
    few, many = constants.noise_directions
    directions = tf.math.reciprocal_no_nan(total_square)
    width = tf.clip_by_value((directions - few) / (many - few), 0.0, 1.0)
    trust = tf.clip_by_value((count - 1) / constants.boost_warm_up, 0.0, 1.0)
    early, late = constants.fresh_slope
    wanted = late + (early - late) / (1 + count / constants.boost_period)
    share = wanted * tf.math.rsqrt(tf.maximum(coherence, squares.shape[0]))
    # The first slopes of a fresh head overstate R, and a leap on them flattens pretrained features.
    most = (1 + (constants.most_boost - 1) * width) ** trust
    return tf.clip_by_value(share * tf.math.rsqrt(squares), 1.0, most)


def factors(state: State, headroom: tf.Tensor) -> tf.Tensor:
    """`headroom` is the factor at which a step would reach the bound."""
    return tf.minimum(tf.exp(state.logarithms), tf.maximum(headroom, 1.0))
