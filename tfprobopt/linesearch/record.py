"""What both kinds of search say of themselves."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.surrogate import Observations
from tfprobopt.linesearch.wolfe import Conditions


class Logs(NamedTuple):
    step_size: tf.Tensor
    evaluations_per_search: tf.Tensor


class SearchRecord(NamedTuple):
    """A finished search, for drawing. The observations are in units of its first trial."""

    observations: Observations
    conditions: Conditions
    start_loss: tf.Tensor
    descent: tf.Tensor
    first_step_size: tf.Tensor
    accepted_step_size: tf.Tensor


def checked(evaluation: Any) -> Any:
    """Returns a rule's evaluation in float64, with a noise that is not negative."""
    evaluation = type(evaluation)(*(tf.cast(value, tf.float64) for value in evaluation))
    # The fallback's estimate can be negative. Adding 0·x keeps a NaN visible.
    noise = evaluation.descent_noise
    return evaluation._replace(descent_noise=tf.maximum(noise, 0.0) + 0 * noise)
