"""The course of the loss since the latest restart."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.ops.tensors import mix

# The first few batches are too noisy to set a record.
_FIRST_RECORD = 5
_TINY = 1e-300  # without a spread, any fall is progress
_NEAR = 0.1  # in standard deviations of the examples' losses


class Trend(NamedTuple):
    batches: tf.Tensor
    overall: tf.Tensor  # the mean loss
    late: tf.Tensor  # the same over about the last quarter of the batches
    variance: tf.Tensor  # of the examples' losses, over that quarter
    best: tf.Tensor  # the lowest `late`
    since_best: tf.Tensor

    @property
    def fall(self) -> tf.Tensor:
        return self.overall - self.late

    @property
    def near_best(self) -> tf.Tensor:
        """The highest loss that is as good as ever."""
        return self.best + _NEAR * tf.sqrt(self.variance)

    def progress(self, batch_size: tf.Tensor) -> tf.Tensor:
        """The fall of the loss over the examples' standard deviation, less its standard error."""
        error = tf.math.rsqrt(batch_size * tf.maximum(self.batches, 1.0))
        return self.fall * tf.math.rsqrt(self.variance + _TINY) - error


def observe(trend: Trend, evaluation: Evaluation) -> Trend:
    """Adds a batch. If its gradient is clipped, its loss counts as a squared error would."""
    batches, clip = trend.batches + 1, evaluation.clip
    loss = mix(trend.late, evaluation.loss, tf.where(batches > 1, clip**2, 1.0))
    rate = 4 / (batches + 3)
    late = mix(trend.late, loss, rate)
    record = (batches < _FIRST_RECORD) | (late < trend.best)
    return Trend(
        batches,
        mix(trend.overall, loss, 1 / batches),
        late,
        mix(trend.variance, clip**4 * evaluation.variance, rate),
        tf.where(record, late, trend.best),
        tf.where(record, 0 * batches, trend.since_best + 1),
    )
